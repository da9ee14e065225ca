// Kernels in which no output depends on a sum. Matrices are row-major.
#pragma once

#include <cstddef>
#include <optional>
#include <span>

#include "trainer/kernels/rotary_scaling.h"
#include "trainer/kernels/weights.h"

namespace ckpt {

// sums += terms
void add_into(std::span<float> sums, const float* terms);

// Rounds an even number of values as Precision::bf16 rounds a factor.
void narrow_to_bf16(std::span<const float> values, Bf16* out);
void widen_from_bf16(const Bf16* values, std::span<float> out);

// hidden[rows, width] = silu(gate) * up, where a row of gate_up[rows, 2 width] holds the gate and then up.
void swiglu_forward(std::size_t rows, std::size_t width, const float* gate_up, float* hidden);
void swiglu_backward(std::size_t rows, std::size_t width, const float* gate_up, const float* d_hidden,
                     float* d_gate_up);

// Rotary positions: channel i of a head turns with channel i + head_size / 2.
struct Rotation {
  std::size_t rows, seq;  // row r has the angles of r % seq
  std::size_t heads, head_size;
  std::size_t stride;   // floats from one row to the next; the heads are at a row's start
  const float* angles;  // [seq, head_size]: a position's cosines, then its sines
};

// The angles of `count` positions from `first`, rounded as Hugging Face's Llama rounds them.
void rotary_angles(double theta, const std::optional<RotaryScaling>& scaling, std::size_t head_size, std::size_t first,
                   std::size_t count, float* angles);

// In place. A rotation's gradient is the same rotation backwards.
void rotate_forward(const Rotation& op, float* values);
void rotate_backward(const Rotation& op, float* gradients);

}  // namespace ckpt
