#include "format/file/state.h"

#include <algorithm>

namespace ckpt {

Result<State> State::create(Plan plan) {
  auto layout = Layout::derive(plan);
  if (!layout) return Failure(layout.error().explain(plan));
  Arena arena = CKPT_TRY(Arena::allocate(layout->extent()));
  return State(std::move(plan), std::move(*layout), std::move(arena));
}

std::optional<std::size_t> State::find(std::string_view name) const {
  for (std::size_t index = 0; index < plan_.size(); ++index) {
    if (plan_[index].name == name || std::ranges::count(plan_[index].aliases, name) != 0) return index;
  }
  return std::nullopt;
}

std::span<std::byte> State::bytes(std::size_t storage, FieldKind kind) const {
  const std::optional<std::size_t> index = layout_.find(storage, kind);
  if (!index) return {};
  const Field& field = layout_.fields()[*index];
  return arena_.bytes().subspan(field.offset, field.bytes);
}

std::span<float> State::floats(std::size_t storage, FieldKind kind) const {
  if (kind == FieldKind::data && plan_.at(storage).dtype != DType::f32) return {};
  const std::span<std::byte> raw = bytes(storage, kind);
  return {reinterpret_cast<float*>(raw.data()), raw.size() / sizeof(float)};
}

FieldSpans State::spans() const {
  FieldSpans spans;
  for (const Field& field : layout_.fields()) spans.push_back(arena_.bytes().subspan(field.offset, field.bytes));
  return spans;
}

}  // namespace ckpt
