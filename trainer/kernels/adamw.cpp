#include "trainer/kernels/adamw.h"

#include <array>
#include <cmath>
#include <numeric>

#include "trainer/kernels/kernel_set.h"
#include "trainer/kernels/scalar_math.h"

namespace ckpt {

using namespace kernels;

void adamw_update(const AdamWStep& step, std::span<float> weight, std::span<float> first_moment,
                  std::span<float> second_moment, std::span<const float> gradient) {
  const AdamWFactors factors{
      .gradient_scale = static_cast<float>(step.gradient_scale),
      .beta1 = static_cast<float>(step.beta1),
      .one_minus_beta1 = static_cast<float>(1 - step.beta1),
      .beta2 = static_cast<float>(step.beta2),
      .one_minus_beta2 = static_cast<float>(1 - step.beta2),
      .root_correction = static_cast<float>(1 / std::sqrt(1 - portable_power(step.beta2, step.step))),
      .eps = static_cast<float>(step.eps),
      .decay = static_cast<float>(1 - step.lr * step.weight_decay),
      .step_size = static_cast<float>(step.lr / (1 - portable_power(step.beta1, step.step))),
  };
  parallel_ranges(weight.size(), kGroup, 1, [&](Range range) {
    active_kernels().adamw(factors, weight.data(), first_moment.data(), second_moment.data(), gradient.data(), range);
  });
}

float euclidean_norm(std::span<const float> values) {
  // Single precision within a stretch, double precision above it. The number of parts is fixed, whatever the threads.
  constexpr std::size_t kStretch = 4096;
  std::array<double, 256> sums{};
  parallel_ranges(sums.size(), 1, values.size() / sums.size(), [&](Range parts) {
    for (std::size_t part = parts.begin; part < parts.end; ++part) {
      const Range range = split(values.size(), kStretch, sums.size(), part);
      for (std::size_t i = range.begin; i < range.end; i += kStretch) {
        sums[part] += active_kernels().sum_of_squares(values.data() + i, std::min(kStretch, range.end - i));
      }
    }
  });
  return static_cast<float>(std::sqrt(std::accumulate(sums.begin(), sums.end(), 0.0)));
}

}  // namespace ckpt
