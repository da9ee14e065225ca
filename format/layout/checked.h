// Checked 64-bit arithmetic for sizes that come from files and flags.
#pragma once

#include <cstdint>
#include <limits>
#include <optional>
#include <span>

#include "format/layout/step.h"

namespace ckpt {

// A count that remembers whether any step towards it overflowed: (Size(rows) * cols * 4 + 1024).get().
class Size {
 public:
  Size(std::uint64_t value) : word_{value, false} {}  // implicit, so that plain numbers mix in

  // The product of a shape: 1 for a scalar, and 0 if any dimension is 0, however large the others.
  [[nodiscard]] static Size product(std::span<const std::uint64_t> shape) {
    auto so_far = Arithmetic::no_dimensions();
    for (const std::uint64_t dimension : shape) so_far = Arithmetic::times(so_far, dimension);
    return {{so_far.value, so_far.overflow && !so_far.has_zero}, 0, 0};
  }

  friend Size operator+(Size a, Size b) { return {Arithmetic::add(a.word_.value, b.word_.value), a, b}; }
  friend Size operator*(Size a, Size b) { return {Arithmetic::multiply(a.word_.value, b.word_.value), a, b}; }

  [[nodiscard]] std::optional<std::uint64_t> get() const {
    return word_.overflow ? std::nullopt : std::optional(word_.value);
  }
  [[nodiscard]] std::uint64_t saturated() const { return get().value_or(std::numeric_limits<std::uint64_t>::max()); }
  [[nodiscard]] bool at_most(std::uint64_t limit) const { return !word_.overflow && word_.value <= limit; }

 private:
  using Arithmetic = Steps<Words64>;
  Size(Arithmetic::Checked word, Size a, Size b)
      : word_{word.value, word.overflow || a.word_.overflow || b.word_.overflow} {}

  Arithmetic::Checked word_;
};

// How many units cover `count`. It cannot overflow.
[[nodiscard]] constexpr std::uint64_t units_in(std::uint64_t count, std::uint64_t unit) {
  return count / unit + (count % unit != 0 ? 1 : 0);
}

}  // namespace ckpt
