// A matrix of weights in the type that it was stored in. Widening is exact, so the type changes no result.
#pragma once

#include "format/layout/dtype.h"

namespace ckpt {

enum class Bf16 : std::uint16_t {};
enum class F16 : std::uint16_t {};

struct Weights {
  const void* data = nullptr;
  DType dtype = DType::f32;

  Weights() = default;
  Weights(const float* values) : data(values) {}  // NOLINT(google-explicit-constructor)
  // `type` is f32, or one that is_16_bits().
  Weights(const void* values, DType type) : data(values), dtype(type) {}

  [[nodiscard]] static bool is_16_bits(DType type) { return type == DType::bf16 || type == DType::f16; }
};

}  // namespace ckpt
