// Inputs for kernel tests, and the checks that every kernel gets.
#pragma once

#include <functional>
#include <span>
#include <vector>

#include "trainer/kernels/kernel_set.h"

namespace ckpt::testing {

using Floats = std::vector<float>;
using Doubles = std::vector<double>;

// Uniform in [-scale, scale).
Floats random_floats(std::size_t count, unsigned seed, float scale = 1);
// NaN, so that an output that is added to, or left out, fails its test.
Floats unwritten(std::size_t count);
Doubles widen(std::span<const float> values);

// The largest difference, over the largest expected magnitude. Infinite if a value is NaN or the lengths differ.
double relative_error(std::span<const float> actual, std::span<const double> expected);
bool same_bytes(std::span<const float> a, std::span<const float> b);

// As Precision::bf16 rounds a factor.
float rounded_to_bf16(float value);

const kernels::KernelSet& sixteen_plain_lanes();
// Those that this CPU has.
std::vector<const kernels::KernelSet*> instruction_sets();

// Uses these kernels and threads until it is destroyed.
class Machine {
 public:
  Machine(const kernels::KernelSet& set, int threads);
  ~Machine();
  Machine(const Machine&) = delete;
  Machine& operator=(const Machine&) = delete;

 private:
  const kernels::KernelSet& before_;
};

using Computation = std::function<std::vector<Floats>()>;

// Whether the outputs are the same bytes on one thread of `a` and on `threads` threads of `b`.
bool agree(const Computation& compute, const kernels::KernelSet& a, const kernels::KernelSet& b, int threads);

// Checks that the outputs are within `tolerance` of `expected` on every instruction set that this CPU has, and the same
// bytes on 1, 2, 3 and 5 threads, on each instruction set but the baseline, and on 16 plain lanes.
void check_kernel(const Computation& compute, const std::vector<Doubles>& expected, double tolerance);

}  // namespace ckpt::testing
