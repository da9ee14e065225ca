// Element types. All are little-endian. This header is installed.
#pragma once

#include <cstdint>
#include <optional>
#include <string_view>

namespace ckpt {

enum class DType : std::uint8_t {
  f64,
  f32,
  f16,
  bf16,
  f8e4m3,  // PyTorch's float8_e4m3fn
  f8e5m2,
  f8e4m3fnuz,
  f8e5m2fnuz,
  f8e8m0,
  f4e2m1x2,  // two values packed in a byte, which is one element
  i64,
  i32,
  i16,
  i8,
  u64,
  u32,
  u16,
  u8,
  boolean,  // named "bool"
  c32,
  c64,
  c128,
};

[[nodiscard]] std::string_view dtype_name(DType dtype);
[[nodiscard]] std::optional<DType> parse_dtype(std::string_view name);

// Bytes an element: a power of two, from 1 to 16.
[[nodiscard]] std::uint64_t dtype_width(DType dtype);

// Real floating point: neither integer, bool nor complex.
[[nodiscard]] constexpr bool is_float(DType dtype) { return dtype <= DType::f4e2m1x2; }

}  // namespace ckpt
