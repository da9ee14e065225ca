#include "format/layout/floats.h"

#include <bit>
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

}  // namespace ckpt
