// The optimizer's arithmetic: the gradient's norm and the AdamW update.
#pragma once

#include <cstdint>
#include <span>

namespace ckpt {

struct AdamWStep {
  std::uint64_t step = 1;  // counts from 1, for the bias correction
  double lr = 1e-3;
  double beta1 = 0.9;
  double beta2 = 0.999;
  double eps = 1e-8;          // added outside the root
  double weight_decay = 0;    // decoupled: the weight shrinks by lr * weight_decay
  double gradient_scale = 1;  // multiplies the gradient first
};

// All four spans have one length. Updating a tensor range by range gives the same bytes as updating it whole.
// Put a series of updates inside kernels::with_team, or each starts and joins the threads anew.
void adamw_update(const AdamWStep& step, std::span<float> weight, std::span<float> first_moment,
                  std::span<float> second_moment, std::span<const float> gradient);

// Summed in an order that depends on the length alone. Not finite if any value is not, or if squares overflow a float.
[[nodiscard]] float euclidean_norm(std::span<const float> values);

}  // namespace ckpt
