// The kernels as AVX-512 runs them, with 16 lanes and its register tile, on vectors that are plain arrays.
#include <algorithm>
#include <array>
#include <bit>
#include <cmath>
#include <cstring>
#include <limits>
#include <utility>

#include "format/layout/floats.h"
#include "tests/trainer/kernels/support.h"
#include "trainer/kernels/scalar_math.h"

#define CKPT_TARGET plain

namespace ckpt::kernels::plain {

constexpr std::size_t kLanes = 16;
constexpr std::size_t kRegisters = 32;
constexpr std::string_view kName = "16 plain lanes";

struct Vec {
  float lane[kLanes];
};

// Out of line, which keeps the unrolled tiles quick to compile.
template <class Operation, class... Operands>
[[gnu::noinline]] Vec by_lane(Operation operation, const Operands&... operands) {
  Vec result;
  for (std::size_t i = 0; i < kLanes; ++i) result.lane[i] = operation(operands.lane[i]...);
  return result;
}

Vec broadcast(float value) {
  return by_lane([=] { return value; });
}
Vec load(const float* from) {
  Vec result;
  std::memcpy(result.lane, from, sizeof(result));
  return result;
}
Vec load_as(DType dtype, const void* from) {
  Vec result;
  to_f32(dtype, {static_cast<const std::byte*>(from), kLanes * dtype_width(dtype)}, result.lane);
  return result;
}
Vec load(const Bf16* from) { return load_as(DType::bf16, from); }
Vec load(const F16* from) { return load_as(DType::f16, from); }
void store(const Vec& value, float* to) { std::memcpy(to, value.lane, sizeof(value)); }

Vec operator+(const Vec& a, const Vec& b) { return by_lane(std::plus(), a, b); }
Vec operator-(const Vec& a, const Vec& b) { return by_lane(std::minus(), a, b); }
Vec operator*(const Vec& a, const Vec& b) { return by_lane(std::multiplies(), a, b); }
Vec operator/(const Vec& a, const Vec& b) { return by_lane(std::divides(), a, b); }

Vec mul_add(const Vec& a, const Vec& b, const Vec& c) {
  return by_lane([](float x, float y, float z) { return std::fma(x, y, z); }, a, b, c);
}
Vec decaying_mul_add(const Vec& a, const Vec& b, const Vec& c) { return mul_add(a, b, c); }
Vec maximum(const Vec& a, const Vec& b) {
  return by_lane([](float x, float y) { return x > y ? x : y; }, a, b);
}
Vec square_root(const Vec& value) {
  return by_lane([](float x) { return std::sqrt(x); }, value);
}
Vec if_less(const Vec& a, const Vec& b, const Vec& then, const Vec& otherwise) {
  return by_lane([](float x, float y, float yes, float no) { return x < y ? yes : no; }, a, b, then, otherwise);
}
Vec low_bits_as_exponent(const Vec& value) {
  return by_lane([](float x) { return std::bit_cast<float>(std::bit_cast<std::uint32_t>(x) << 23); }, value);
}

Vec first_of_pair(const Vec& pairs) {
  return by_lane([](float x) { return std::bit_cast<float>(std::bit_cast<std::uint32_t>(x) << 16); }, pairs);
}
Vec second_of_pair(const Vec& pairs) {
  return by_lane([](float x) { return std::bit_cast<float>(std::bit_cast<std::uint32_t>(x) & 0xffff0000); }, pairs);
}
Vec round_into_pair(const Vec& first, const Vec& second) {
  const auto bits = [](float x) { return std::bit_cast<std::uint32_t>(testing::rounded_to_bf16(x)); };
  return by_lane([=](float x, float y) { return std::bit_cast<float>(bits(x) >> 16 | bits(y)); }, first, second);
}
Vec every_other(std::size_t first, const Vec& low, const Vec& high) {
  Vec result;
  for (std::size_t i = first; i < 2 * kLanes; i += 2) result.lane[i / 2] = (i < kLanes ? low : high).lane[i % kLanes];
  return result;
}
Vec even_lanes(const Vec& low, const Vec& high) { return every_other(0, low, high); }
Vec odd_lanes(const Vec& low, const Vec& high) { return every_other(1, low, high); }

template <std::size_t kRows>
void transpose_block(const float* from, std::size_t from_stride, float* to, std::size_t to_stride) {
  for (std::size_t row = 0; row < kRows; ++row) {
    for (std::size_t col = 0; col < 4; ++col) to[col * to_stride + row] = from[row * from_stride + col];
  }
}

}  // namespace ckpt::kernels::plain

#include "trainer/kernels/vector/kernels-inl.h"

const ckpt::kernels::KernelSet& ckpt::testing::sixteen_plain_lanes() { return kernels::plain::kKernels; }
