#include "trainer/kernels/layer_norm.h"

#include "trainer/kernels/kernel_set.h"

namespace ckpt {

using namespace kernels;

void layer_norm_forward(const LayerNorm& op) {
  parallel_ranges(op.rows, 1, op.channels, [&](Range rows) { active_kernels().norm_forward(op, rows); });
}

void layer_norm_backward(const LayerNorm& op, const LayerNormGradients& gradients) {
  const KernelSet& set = active_kernels();
  if (gradients.d_in != nullptr) {
    parallel_ranges(op.rows, 1, op.channels, [&](Range rows) { set.norm_backward_input(op, gradients, rows); });
  }
  if (gradients.d_weight != nullptr || gradients.d_bias != nullptr) {
    parallel_ranges(op.channels, kGroup, op.rows,
                    [&](Range cols) { set.norm_backward_parameters(op, gradients, cols); });
  }
}

}  // namespace ckpt
