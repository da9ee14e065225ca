#include "trainer/model/import.h"

#include "format/layout/floats.h"

namespace ckpt {
namespace {

// A field that cannot be read straight into the State.
struct Conversion {
  std::size_t field;
  const foreign::Gpt2Parameter* origin;
  std::span<float> out;
};

Status convert_field(const Source& source, const Conversion& conversion) {
  const foreign::Gpt2Parameter& origin = *conversion.origin;
  const DType dtype = source.catalog().field(conversion.field).dtype;
  const std::uint64_t width = dtype_width(dtype);
  std::vector<float> transposed(origin.transposed ? conversion.out.size() : 0);
  std::span<float> rest = origin.transposed ? transposed : conversion.out;
  CKPT_TRY(stream_field(source, conversion.field, origin.first_element * width, rest.size() * width,
                        [&](std::span<const std::byte> part) {
                          to_f32(dtype, part, rest.first(part.size() / width));
                          rest = rest.subspan(part.size() / width);
                          return Status();
                        }));
  if (!origin.transposed) return {};
  const std::uint64_t rows = origin.shape.front();
  const std::uint64_t cols = origin.shape.back();
  for (std::uint64_t row = 0; row < rows; ++row) {
    for (std::uint64_t col = 0; col < cols; ++col) conversion.out[row * cols + col] = transposed[col * rows + row];
  }
  return {};
}

}  // namespace

Result<Import> find_import(const Source& source) {
  foreign::FoundGpt2 found = CKPT_TRY(foreign::find_gpt2(source));
  const ModelConfig config{found.sizes.layers, found.sizes.heads, found.sizes.channels, found.sizes.context,
                           found.sizes.vocab};
  if (const Status valid = check_config(config); !valid) {
    return at(source.path(), fail(Code::MalformedFile, "the model's sizes are impossible: {}", valid.error().message));
  }
  Import import{config, model_plan(config), std::move(found.parameters)};
  for (std::size_t index = 0; index < import.plan.size(); ++index) {
    Storage& ours = import.plan[index];
    const Storage& theirs = source.catalog().plan()[import.origins.at(index).storage];
    ours.role = theirs.role == Role::trainable ? Role::trainable : Role::frozen;
    ours.step = theirs.step;
    ours.init = theirs.init;
  }
  return import;
}

Status load_import(const Source& source, const Import& import, Take take, const State& state, const Work& work) {
  const Layout& layout = source.catalog().layout();
  FieldSpans whole(layout.fields().size());
  std::vector<Conversion> conversions;
  for (std::size_t index = 0; index < import.origins.size(); ++index) {
    const foreign::Gpt2Parameter& origin = import.origins[index];
    for (const FieldKind kind : {FieldKind::data, FieldKind::first_moment, FieldKind::second_moment}) {
      const std::optional<std::size_t> field =
          layout.find(kind == FieldKind::data ? origin.values : origin.storage, kind);
      const std::span<float> out = state.floats(index, kind);
      if (!field || out.empty() || (take == Take::weights && kind != FieldKind::data)) continue;
      const Field& theirs = layout.fields()[*field];
      if (theirs.dtype == DType::f32 && theirs.elements == out.size() && !origin.transposed && whole[*field].empty()) {
        whole[*field] = std::as_writable_bytes(out);
      } else {
        conversions.push_back({*field, &origin, out});
      }
    }
  }
  CKPT_TRY(read_fields(source, whole, work));
  return parallel_for(conversions.size(), work,
                      [&](std::uint64_t index, unsigned) { return convert_field(source, conversions[index]); });
}

}  // namespace ckpt
