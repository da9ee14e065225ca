#pragma once

#include <cstddef>
#include <optional>
#include <span>
#include <string_view>
#include <vector>

#include "format/file/arena.h"
#include "format/layout/layout.h"

namespace ckpt {

// The memory of each field of a layout, in the order of Layout::fields().
using FieldSpans = std::vector<std::span<std::byte>>;

// Every field of a plan in one page-aligned arena, in file order. It starts as zeros.
class State {
 public:
  [[nodiscard]] static Result<State> create(Plan plan);

  [[nodiscard]] const Plan& plan() const { return plan_; }
  [[nodiscard]] const Layout& layout() const { return layout_; }

  // The index of the storage with this name or alias, by a search through the plan.
  [[nodiscard]] std::optional<std::size_t> find(std::string_view name) const;

  // Empty for a moment of a storage that has none.
  [[nodiscard]] std::span<std::byte> bytes(std::size_t storage, FieldKind kind = FieldKind::data) const;
  // Empty also for a field that is not f32.
  [[nodiscard]] std::span<float> floats(std::size_t storage, FieldKind kind = FieldKind::data) const;

  [[nodiscard]] FieldSpans spans() const;

 private:
  State(Plan plan, Layout layout, Arena arena)
      : plan_(std::move(plan)), layout_(std::move(layout)), arena_(std::move(arena)) {}

  Plan plan_;
  Layout layout_;
  Arena arena_;
};

}  // namespace ckpt
