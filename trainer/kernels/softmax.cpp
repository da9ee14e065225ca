#include "trainer/kernels/softmax.h"

#include <numeric>

#include "trainer/kernels/kernel_set.h"

namespace ckpt {

using namespace kernels;

void softmax(std::span<float> logits) {
  parallel_tasks(1, 0, [&](std::size_t, float*) { active_kernels().softmax(logits.data(), logits.size(), 1.0F); });
}

float cross_entropy(float* logits, std::size_t classes, std::size_t stride, std::span<const std::int32_t> targets,
                    float* row_losses) {
  const auto count = static_cast<double>(targets.size());
  const auto share = static_cast<float>(1 / count);
  parallel_ranges(targets.size(), 1, classes, [&](Range rows) {
    for (std::size_t i = rows.begin; i < rows.end; ++i) {
      float* const row = logits + i * stride;
      const double wanted = row[targets[i]];
      row_losses[i] = static_cast<float>(active_kernels().softmax(row, classes, share) - wanted);
      row[targets[i]] -= share;
    }
  });
  return static_cast<float>(std::accumulate(row_losses, row_losses + targets.size(), 0.0) / count);
}

}  // namespace ckpt
