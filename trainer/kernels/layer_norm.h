// Layer norm over the last axis.
#pragma once

#include <cstddef>

namespace ckpt {

struct LayerNorm {
  std::size_t rows, channels;
  const float* in;      // [rows, channels]
  const float* weight;  // [channels]
  const float* bias;    // [channels]
  float* out;           // [rows, channels]
  float* statistics;    // [rows, 2]: the mean and 1 / deviation, for the backward pass
  float eps = 1e-5F;
};

// A null gradient is not computed.
struct LayerNormGradients {
  const float* d_out;
  float* d_in;
  float* d_weight;
  float* d_bias;
  bool adds_to_d_in = false;  // for an input that also feeds a residual connection
};

void layer_norm_forward(const LayerNorm& op);

// After layer_norm_forward(op).
void layer_norm_backward(const LayerNorm& op, const LayerNormGradients& gradients);

}  // namespace ckpt
