// Causal attention, scaled by 1 / sqrt(head_size). No seq x seq matrix is kept: the backward pass forms its tiles
// again.
#pragma once

#include <cstddef>

#include "trainer/kernels/precision.h"

namespace ckpt {

// A row of qkv holds a position's query heads, then its key heads, then its value heads.
struct AttentionShape {
  std::size_t batch, seq, heads, head_size;
  std::size_t kv_heads = heads;  // divides heads; consecutive query heads share one

  [[nodiscard]] constexpr std::size_t group_size() const { return heads / kv_heads; }
  [[nodiscard]] constexpr std::size_t out_width() const { return heads * head_size; }
  [[nodiscard]] constexpr std::size_t qkv_width() const { return (heads + 2 * kv_heads) * head_size; }
  [[nodiscard]] constexpr std::size_t key_offset(std::size_t kv_head) const { return (heads + kv_head) * head_size; }
  [[nodiscard]] constexpr std::size_t value_offset(std::size_t kv_head) const { return key_offset(kv_heads + kv_head); }
};

struct Attention {
  AttentionShape shape;
  const float* qkv;   // [batch, seq, qkv_width]
  float* out;         // [batch, seq, out_width]
  float* statistics;  // [batch, heads, attention_statistics_floats(seq)], for the backward pass
  Precision precision = Precision::f32;
};

[[nodiscard]] std::size_t attention_statistics_floats(std::size_t seq);

void attention_forward(const Attention& op);

// After attention_forward(op). Overwrites d_qkv.
void attention_backward(const Attention& op, const float* d_out, float* d_qkv);

// out[out_width] for the last position of one sequence, qkv[seq, qkv_width]: a step of decoding.
void attention_last_position(const AttentionShape& shape, const float* qkv, float* out);

}  // namespace ckpt
