// An RMS norm of each query head and each key head of attention. All query heads share one scale, and all key heads
// another.
#pragma once

#include "trainer/kernels/attention.h"

namespace ckpt {

struct HeadNorm {
  AttentionShape shape;
  const float* in;                         // [batch, seq, qkv_width]
  const float *query_weight, *key_weight;  // [head_size]
  float* out;                              // like `in`, which it may be; the values are copied
  float* statistics;                       // [2, batch, seq, heads + 2 kv_heads], for the backward pass
  float eps;
};

// A null gradient of a weight is not computed.
struct HeadNormGradients {
  float* d_qkv;  // enters as the gradient of `out`, and leaves as that of `in`
  float *d_query_weight, *d_key_weight;
  float* by_column;  // [qkv_width], to work in
};

void head_norm_forward(const HeadNorm& op);

// After head_norm_forward(op), if its `out` is not its `in`. A weight's gradient is summed over rows, then over heads.
void head_norm_backward(const HeadNorm& op, const HeadNormGradients& gradients);

}  // namespace ckpt
