#include "format/layout/layout.h"

#include "format/layout/step.h"

namespace ckpt {
namespace {

using Step = Steps<Words64>;

Code code_of(std::uint64_t failure) { return static_cast<Code>(failure - 1); }

}  // namespace

std::string_view field_kind_name(FieldKind kind) {
  return kind == FieldKind::data ? "data" : kind == FieldKind::first_moment ? "first-moment" : "second-moment";
}

std::string_view stage_name(Stage stage) { return stage == Stage::parameters ? "parameters" : "moments"; }

Error Rejection::explain(const Plan& plan) const {
  const Storage& failed = plan[storage];
  const char* cause = code == Code::MomentDomainTooLarge ? "has more than 2^53 elements, too many for moments"
                                                         : "does not fit in 64-bit offsets";
  return about(failed.name, fail(code, "{} ({} {}) {} (stage {}, ordinal {}).", failed.name, dtype_name(failed.dtype),
                                 shape_text(failed.shape), cause, stage_name(stage), ordinal))
      .value();
}

tl::expected<Layout, Rejection> Layout::derive(const Plan& plan, std::uint64_t cursor) {
  Layout layout;
  layout.extent_ = cursor;
  if (const auto rejection = layout.place_parameters(plan)) return tl::unexpected(*rejection);
  if (const auto rejection = layout.place_moments(plan)) return tl::unexpected(*rejection);
  return layout;
}

std::optional<Rejection> Layout::place_parameters(const Plan& plan) {
  for (std::size_t index = 0; index < plan.size(); ++index) {
    const Storage& storage = plan[index];
    Step::Product shape = Step::no_dimensions();
    for (const std::uint64_t dimension : storage.shape) shape = Step::times(shape, dimension);
    const Step::Parameter placed = Step::parameter(extent_, shape, dtype_width(storage.dtype));
    if (placed.failure != 0) return Rejection{Stage::parameters, code_of(placed.failure), index, index};
    fields_.push_back({index, FieldKind::data, storage.dtype, placed.offset, placed.bytes, placed.elements});
    extent_ = placed.cursor;
  }
  return std::nullopt;
}

std::optional<Rejection> Layout::place_moments(const Plan& plan) {
  first_moment_.resize(plan.size());
  std::uint64_t ordinal = 0;
  for (std::size_t index = 0; index < plan.size(); ++index) {
    if (plan[index].role != Role::trainable) continue;
    const std::uint64_t elements = fields_[index].elements;
    const Step::Moments placed = Step::moments(extent_, elements);
    if (placed.failure != 0) return Rejection{Stage::moments, code_of(placed.failure), index, ordinal};
    first_moment_[index] = fields_.size();
    fields_.push_back({index, FieldKind::first_moment, DType::f32, placed.first, placed.bytes, elements});
    fields_.push_back({index, FieldKind::second_moment, DType::f32, placed.second, placed.bytes, elements});
    extent_ = placed.cursor;
    ++ordinal;
  }
  return std::nullopt;
}

std::optional<std::size_t> Layout::find(std::size_t storage, FieldKind kind) const {
  const std::size_t first = first_moment_.at(storage);
  if (kind == FieldKind::data) return storage;
  if (first == 0) return std::nullopt;
  return kind == FieldKind::first_moment ? first : first + 1;
}

}  // namespace ckpt
