// Softmax, alone and with the cross-entropy loss and its gradient.
#pragma once

#include <cstddef>
#include <cstdint>
#include <span>

namespace ckpt {

// In place.
void softmax(std::span<float> logits);

// Returns the mean loss of logits[rows, classes], which has a row for each target, `stride` floats apart, and replaces
// the logits by that mean's gradient. Every target is below `classes`. row_losses[rows] receives each row's loss.
float cross_entropy(float* logits, std::size_t classes, std::size_t stride, std::span<const std::int32_t> targets,
                    float* row_losses);

}  // namespace ckpt
