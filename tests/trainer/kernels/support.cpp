#include "tests/trainer/kernels/support.h"

#include <doctest/doctest.h>

#include <array>
#include <cmath>
#include <cstring>
#include <limits>
#include <random>
#include <string>

#include "format/layout/floats.h"
#include "trainer/kernels/isa.h"

namespace ckpt::testing {

Floats random_floats(std::size_t count, unsigned seed, float scale) {
  std::mt19937 generator(seed);
  Floats values(count);
  for (float& value : values) value = (static_cast<float>(generator() >> 8) * 0x1p-23F - 1) * scale;
  return values;
}

Floats unwritten(std::size_t count) { return Floats(count, std::numeric_limits<float>::quiet_NaN()); }

Doubles widen(std::span<const float> values) { return {values.begin(), values.end()}; }

double relative_error(std::span<const float> actual, std::span<const double> expected) {
  if (actual.size() != expected.size()) return std::numeric_limits<double>::infinity();
  double worst = 0;
  double largest = std::numeric_limits<double>::min();
  for (std::size_t i = 0; i < actual.size(); ++i) {
    const double difference = std::abs(actual[i] - expected[i]);
    if (std::isnan(difference)) return std::numeric_limits<double>::infinity();
    worst = std::max(worst, difference);
    largest = std::max(largest, std::abs(expected[i]));
  }
  return worst / largest;
}

bool same_bytes(std::span<const float> a, std::span<const float> b) {
  const auto bytes_a = std::as_bytes(a);
  const auto bytes_b = std::as_bytes(b);
  return std::equal(bytes_a.begin(), bytes_a.end(), bytes_b.begin(), bytes_b.end());
}

float rounded_to_bf16(float value) {
  if (std::fpclassify(value) == FP_SUBNORMAL) return std::copysign(0.0F, value);
  std::array<std::byte, 2> narrow{};
  from_f32(DType::bf16, {&value, 1}, narrow);
  to_f32(DType::bf16, narrow, {&value, 1});
  return value;
}

std::vector<const kernels::KernelSet*> instruction_sets() {
  using namespace kernels;
  std::vector sets{avx512_bf16_kernels(), avx512_kernels(), avx2_kernels(), neon_kernels(), baseline_kernels()};
  std::erase(sets, nullptr);
  return sets;
}

Machine::Machine(const kernels::KernelSet& set, int threads) : before_(kernels::active_kernels()) {
  kernels::use_kernels(set);
  set_threads(threads);
}

Machine::~Machine() {
  kernels::use_kernels(before_);
  set_threads(0);
}

namespace {

std::vector<Floats> outputs_on(const Computation& compute, const kernels::KernelSet& set, int threads) {
  const Machine machine(set, threads);
  return compute();
}

}  // namespace

bool agree(const Computation& compute, const kernels::KernelSet& a, const kernels::KernelSet& b, int threads) {
  const std::vector<Floats> left = outputs_on(compute, a, 1);
  const std::vector<Floats> right = outputs_on(compute, b, threads);
  return std::equal(left.begin(), left.end(), right.begin(), right.end(), same_bytes);
}

void check_kernel(const Computation& compute, const std::vector<Doubles>& expected, double tolerance) {
  for (const auto* set : instruction_sets()) {
    const std::string isa(set->name);
    CAPTURE(isa);
    const std::vector<Floats> outputs = outputs_on(compute, *set, 1);
    REQUIRE(outputs.size() == expected.size());
    for (std::size_t output = 0; output < outputs.size(); ++output) {
      CAPTURE(output);
      CHECK_LE(relative_error(outputs[output], expected[output]), tolerance);
    }
    if (set != kernels::baseline_kernels()) CHECK(agree(compute, *set, sixteen_plain_lanes(), 1));
  }
  for (const int threads : {2, 3, 5}) {
    CAPTURE(threads);
    CHECK(agree(compute, kernels::active_kernels(), kernels::active_kernels(), threads));
  }
}

}  // namespace ckpt::testing

// LLVM's OpenMP runtime loses a buffer when the number of threads changes within a process, as it does in these tests.
extern "C" const char* __lsan_default_suppressions() { return "leak:libomp.so\n"; }
