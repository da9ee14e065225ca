#include "format/layout/floats.h"

#include <algorithm>
#include <bit>
#include <cmath>
#include <cstring>
#include <stdexcept>

namespace ckpt {
namespace {

static_assert(std::endian::native == std::endian::little, "tensors are used in memory as they lie in files");

float from_f16(std::uint16_t half) {
  const std::uint32_t sign = (half & 0x8000U) << 16;
  const std::uint32_t magnitude = half & 0x7fffU;
  if (magnitude >= 0x7c00) return std::bit_cast<float>(sign | 0x7f800000U | magnitude << 13);
  if (magnitude >= 0x0400) return std::bit_cast<float>(sign | ((magnitude << 13) + ((127 - 15) << 23)));
  return std::bit_cast<float>(sign | std::bit_cast<std::uint32_t>(static_cast<float>(magnitude) * 0x1p-24F));
}

// A NaN keeps the top of its payload, and stays a NaN if that is empty.
std::uint16_t to_f16(float value) {
  const auto bits = std::bit_cast<std::uint32_t>(value);
  const std::uint32_t sign = bits >> 16 & 0x8000U;
  const std::uint32_t magnitude = bits & 0x7fffffffU;
  if (magnitude > 0x7f800000U) return sign | 0x7c00U | std::max(magnitude >> 13 & 0x3ffU, 1U);
  // Beside 0.5, a float's last place is that of the subnormal halves, so the addition does the rounding.
  if (magnitude < 0x38800000U) return sign | (std::bit_cast<std::uint32_t>(std::fabs(value) + 0.5F) - 0x3f000000U);
  const std::uint32_t rounded = (magnitude - ((127 - 15) << 23) + 0xfffU + (magnitude >> 13 & 1)) >> 13;
  return sign | std::min(rounded, 0x7c00U);
}

std::uint16_t to_bf16(float value) {
  const auto bits = std::bit_cast<std::uint32_t>(value);
  if (std::isnan(value)) return bits >> 16 | ((bits & 0x7f0000U) == 0 ? 1 : 0);
  return (bits + 0x7fffU + (bits >> 16 & 1)) >> 16;
}

template <class Convert>
void store_each(std::span<const float> values, std::span<std::byte> out, Convert convert) {
  for (std::size_t index = 0; index < values.size(); ++index) {
    const auto stored = convert(values[index]);
    std::memcpy(out.data() + index * sizeof stored, &stored, sizeof stored);
  }
}

template <class Stored, class Convert>
void convert_each(std::span<const std::byte> bytes, std::span<float> out, Convert convert) {
  for (std::size_t index = 0; index < out.size(); ++index) {
    Stored stored;
    std::memcpy(&stored, bytes.data() + index * sizeof stored, sizeof stored);
    out[index] = convert(stored);
  }
}

}  // namespace

void to_f32(DType dtype, std::span<const std::byte> bytes, std::span<float> out) {
  if (!converts_to_f32(dtype) || bytes.size() != out.size() * dtype_width(dtype)) {
    throw std::logic_error("to_f32 was given the wrong dtype or size");
  }
  if (dtype == DType::f64) {
    convert_each<double>(bytes, out, [](double wide) { return static_cast<float>(wide); });
  } else if (dtype == DType::f32) {
    convert_each<float>(bytes, out, [](float same) { return same; });
  } else if (dtype == DType::f16) {
    convert_each<std::uint16_t>(bytes, out, from_f16);
  } else {
    convert_each<std::uint16_t>(bytes, out, [](std::uint32_t top) { return std::bit_cast<float>(top << 16); });
  }
}

void from_f32(DType dtype, std::span<const float> values, std::span<std::byte> out) {
  if (!converts_to_f32(dtype) || dtype == DType::f64 || out.size() != values.size() * dtype_width(dtype)) {
    throw std::logic_error("from_f32 was given the wrong dtype or size");
  }
  if (dtype == DType::f32) {
    std::ranges::copy(std::as_bytes(values), out.begin());
  } else if (dtype == DType::f16) {
    store_each(values, out, [](float value) { return to_f16(value); });
  } else {
    store_each(values, out, [](float value) { return to_bf16(value); });
  }
}

}  // namespace ckpt
