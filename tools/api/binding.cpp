#include "tools/api/binding.h"

namespace ckpt {
namespace {

Status check_tensor(const Tensor& tensor) {
  const bool half = (tensor.first_moment == nullptr) != (tensor.second_moment == nullptr);
  if (half || (tensor.is_buffer && tensor.first_moment != nullptr)) {
    return about(tensor.name,
                 fail(Code::BadUsage, "{} needs both moments or neither; a buffer has neither.", tensor.name));
  }
  return {};
}

Result<std::span<std::byte>> memory_of(const Tensor& tensor, const Field& field) {
  void* const start = field.kind == FieldKind::data           ? tensor.data
                      : field.kind == FieldKind::first_moment ? tensor.first_moment
                                                              : tensor.second_moment;
  if (start != nullptr) return std::span(static_cast<std::byte*>(start), field.bytes);
  if (field.kind != FieldKind::data || field.bytes == 0) return {};
  return about(tensor.name, fail(Code::BadUsage, "{} has no data.", tensor.name));
}

// How the stored tensor differs from the program's, or nothing.
std::string difference(const Storage& stored, const Tensor& tensor, bool whole) {
  if (stored.dtype != tensor.dtype || stored.shape != tensor.shape) {
    return say("is stored as {} {}, not {} {}", dtype_name(stored.dtype), shape_text(stored.shape),
               dtype_name(tensor.dtype), shape_text(tensor.shape));
  }
  if (tensor.first_moment != nullptr && stored.role != Role::trainable) return "is stored without moments";
  if (whole && tensor.first_moment == nullptr && stored.role == Role::trainable) return "is stored with moments";
  if (tensor.step != nullptr && !stored.step) return "is stored without a step";
  return "";
}

}  // namespace

Result<std::unique_ptr<Source>> source_of(std::span<const Tensor> tensors, std::optional<std::uint64_t> step,
                                          const Value& metadata) {
  Manifest manifest{.step = step, .metadata = metadata};
  for (const Tensor& tensor : tensors) {
    CKPT_TRY(check_tensor(tensor));
    const Role role = tensor.first_moment != nullptr ? Role::trainable : tensor.is_buffer ? Role::state : Role::frozen;
    manifest.plan.push_back({tensor.name, role, tensor.dtype, tensor.shape, tensor.aliases});
    if (tensor.step != nullptr) manifest.plan.back().step = *tensor.step;
  }
  const auto layout = Layout::derive(manifest.plan);
  if (!layout) return Failure(layout.error().explain(manifest.plan));
  FieldSpans spans;
  for (const Field& field : layout->fields()) spans.push_back(CKPT_TRY(memory_of(tensors[field.storage], field)));
  return MemorySource::make(std::move(manifest), std::move(spans));
}

Result<FieldSpans> match_fields(const Source& source, std::span<const Tensor> tensors, bool whole) {
  const Catalog& catalog = source.catalog();
  std::vector<const Tensor*> owners(catalog.plan().size());
  std::string mismatches;
  for (const Tensor& tensor : tensors) {
    CKPT_TRY(check_tensor(tensor));
    const std::optional<std::size_t> index = catalog.find(tensor.name);
    const std::string why = !index                      ? "is missing from the checkpoint"
                            : owners[*index] != nullptr ? "is stored as one tensor with " + owners[*index]->name
                                                        : difference(catalog.plan()[*index], tensor, whole);
    if (!why.empty()) mismatches += say("\n  {} {}", tensor.name, why);
    if (index) owners[*index] = &tensor;
  }
  for (std::size_t index = 0; index < owners.size(); ++index) {
    const Storage& stored = catalog.plan()[index];
    const bool optional = stored.attachment || (stored.slot && !whole);
    if (owners[index] == nullptr && !optional) mismatches += say("\n  {} is extra in the checkpoint", stored.name);
  }
  if (!mismatches.empty()) {
    Failure failure = fail(Code::PlanMismatch, "the checkpoint does not fit these tensors, and nothing was changed:");
    failure.value().message += mismatches;
    return at(source.path(), std::move(failure));
  }
  FieldSpans spans;
  for (const Field& field : catalog.layout().fields()) {
    spans.emplace_back();
    if (owners[field.storage] != nullptr) spans.back() = CKPT_TRY(memory_of(*owners[field.storage], field));
  }
  return spans;
}

Status fill(const Source& source, const FieldSpans& spans, std::span<const Tensor> tensors) {
  CKPT_TRY(read_fields(source, spans, {}));
  const Catalog& catalog = source.catalog();
  for (const Tensor& tensor : tensors) {
    if (tensor.step != nullptr) *tensor.step = catalog.plan()[catalog.find(tensor.name).value()].step.value();
  }
  return {};
}

}  // namespace ckpt
