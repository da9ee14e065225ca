// The two arithmetics of the matrix products, attention's among them. Each gives the same bytes on every machine.
#pragma once

#include <cstdint>

namespace ckpt {

enum class Precision : std::uint8_t {
  f32,
  // Both factors are rounded to bf16, to nearest even, and denormals to zero. The sum is of f32, and takes the terms in
  // pairs, the second before the first: 1, 0, 3, 2, ... A last term that is alone is paired with 0 * 0.
  bf16,
};

}  // namespace ckpt
