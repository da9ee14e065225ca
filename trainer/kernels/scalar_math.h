// Elementary functions from IEEE additions, multiplications and divisions alone. The C library picks its own by CPU and
// changes them between versions, and their last bits would reach a checkpoint.
#pragma once

#include <bit>
#include <cstdint>
#include <numbers>

namespace ckpt::kernels {

// ln(x) within 1e-12, for a positive, normal x; NaN for infinity and NaN.
inline double portable_log(double x) {
  // x = 2^exponent * m with m in [sqrt(1/2), sqrt(2)), and ln(m) = 2 atanh((m - 1) / (m + 1)).
  constexpr auto kLowest = std::bit_cast<std::uint64_t>(std::numbers::sqrt2 / 2);
  constexpr std::uint64_t kFraction = (std::uint64_t{1} << 52) - 1;
  const std::uint64_t above = std::bit_cast<std::uint64_t>(x) - kLowest + std::bit_cast<std::uint64_t>(1.0);
  // The biased exponent becomes the fraction of 2^52: SSE2 has no vector conversion from 64-bit integers.
  const double exponent = std::bit_cast<double>(above >> 52 | std::bit_cast<std::uint64_t>(0x1p52)) - (0x1p52 + 1023);
  const auto m = std::bit_cast<double>((above & kFraction) + kLowest);
  const double s = (m - 1) / (m + 1);
  const double z = s * s;
  const double series = 1 + z * (1. / 3 + z * (1. / 5 + z * (1. / 7 + z * (1. / 9 + z * (1. / 11 + z * (1. / 13))))));
  return exponent * std::numbers::ln2 + 2 * s * series + x * 0;
}

// e^x within 1e-12 of itself, for x in [-700, 700]: a series for e^(x / 1024), squared ten times.
inline double portable_exp(double x) {
  double result = 1;
  for (int term = 18; term > 0; --term) result = 1 + result * (x / 1024) / term;
  for (int squaring = 0; squaring < 10; ++squaring) result *= result;
  return result;
}

struct CosSin {
  double cos, sin;
};

// Of the angle 2 pi turns, within 1e-10, for turns in [0, 1].
inline CosSin portable_cos_sin(double turns) {
  // The series take a quarter of the angle's distance from pi, at most pi / 4. Two doublings undo that.
  const double x = (turns - 0.5) * (std::numbers::pi / 2);
  const double z = x * x;
  const double s = x * (1 - z * (1. / 6 - z * (1. / 120 - z * (1. / 5040 - z * (1. / 362880 - z * (1. / 39916800))))));
  const double c =
      1 - z * (1. / 2 - z * (1. / 24 - z * (1. / 720 - z * (1. / 40320 - z * (1. / 3628800 - z * (1. / 479001600))))));
  const double half_sin = 2 * s * c;
  const double half_cos = (c - s) * (c + s);
  return {(half_sin - half_cos) * (half_sin + half_cos), -2 * half_sin * half_cos};
}

inline double portable_power(double base, std::uint64_t exponent) {
  double result = 1;
  for (; exponent != 0; exponent /= 2, base *= base) {
    if (exponent % 2 == 1) result *= base;
  }
  return result;
}

}  // namespace ckpt::kernels
