// The single-threaded vector code of one instruction set. The public kernels cut their outputs into ranges, and make
// one indirect call through this table for each.
#pragma once

#include <cstddef>
#include <cstdint>
#include <string_view>

#include "trainer/kernels/attention.h"
#include "trainer/kernels/parallel.h"
#include "trainer/kernels/precision.h"
#include "trainer/kernels/weights.h"

namespace ckpt::kernels {

// Floats in a cache line, and the number of lanes in which every sum along a row is formed on every instruction set.
inline constexpr std::size_t kGroup = 16;

// Element (i, k) of a factor is data[i * outer_stride + k * depth_stride]. One of the strides is 1.
struct Factor {
  const float* data;
  std::size_t outer_stride, depth_stride;
};

// The right factor, which may be of 16 bits if its depth stride is 1.
struct RightFactor {
  Weights values;
  std::size_t outer_stride, depth_stride;
};

// What becomes of a finished sum.
enum class Finish : std::uint8_t {
  Keep,
  Add,       // out = sum + other
  Multiply,  // out = sum * other
  Gelu,      // out = gelu(sum), and slope = gelu'(sum) unless it is null
};

// out[i, j] = finish(bias[j] + a(i, 0) b(j, 0) + a(i, 1) b(j, 1) + ...), as one chain of fused multiply-adds. No size
// is 0.
struct Product {
  std::size_t rows, cols, depth;
  Factor a;
  RightFactor b;
  float* out;
  std::size_t out_stride;  // also of `other` and `slope`
  const float* bias = nullptr;
  Finish finish = Finish::Keep;
  const float* other = nullptr;
  float* slope = nullptr;
  float* row_sums = nullptr;  // receives a(i, 0) + a(i, 1) + ...; only if a's outer stride is 1
  bool continues = false;     // the chains start from `out`, and not from the bias
};

// A panel of b stays in the L2 cache while a block of a passes by it a tile at a time. A chain goes on from block to
// block, so these sizes affect only speed. A depth counts slots of 32 bits, which hold an f32 or a pair of bf16.
inline constexpr std::size_t kBlockRows = 1056;
inline constexpr std::size_t kPanelFloats = std::size_t{48} * 1024;
inline constexpr std::size_t kWidestPanel = 192;
inline constexpr std::size_t kMostPackedDepth = 512;
inline constexpr std::size_t kWidestTile = 32;
inline constexpr std::size_t kPackedBlockFloats = kBlockRows * (kMostPackedDepth + kGroup);
inline constexpr std::size_t kProductScratchFloats = kPackedBlockFloats + kPanelFloats;

// Attention takes this many queries at once, one a lane. It decides which masked terms enter a sum as zeros, so it is
// the same on every instruction set.
inline constexpr std::size_t kQueryTile = 32;
inline constexpr std::size_t kKeyTile = 48;

// One head's keys, values and their gradients; a query tile's scores; and its queries and gradients in both layouts.
constexpr std::size_t attention_scratch_floats(const AttentionShape& shape) {
  const std::size_t width = round_up(shape.head_size, kWidestTile);
  return 4 * (shape.seq + 1) * width + kQueryTile * (shape.seq + 3 * kKeyTile + 6 * width + 1);
}

// A norm of a matrix [rows, cols], forward or backward. Null stands for what it does in norm.h.
struct NormPass {
  std::size_t rows, cols;
  std::size_t groups = 1;  // equal runs of a row, each with its own statistics
  bool centres = true;     // false for RMS norm
  float eps = 0;
  const float* in = nullptr;
  const float *weight = nullptr, *bias = nullptr;  // [cols]
  float* out = nullptr;
  float *mean = nullptr, *inverse_deviation = nullptr;  // [rows, groups], or [cols] for a norm of columns
  const float *running_mean = nullptr, *running_variance = nullptr;
  const float* d_out = nullptr;
  float *d_in = nullptr, *d_weight = nullptr, *d_bias = nullptr;
  bool adds_to_d_in = false;
};

// The factors of one AdamW update, each rounded once from double precision.
struct AdamWFactors {
  float gradient_scale, beta1, one_minus_beta1, beta2, one_minus_beta2, root_correction, eps, decay, step_size;
};

// The kernels that there are for each Precision.
struct ProductKernels {
  // At most kBlockRows rows.
  void (*product)(const Product&, Range rows, Range cols, float* scratch);
  void (*attention_forward)(const Attention&, std::size_t sequence, std::size_t head, float* scratch);
  void (*attention_backward)(const Attention&, const float* d_out, float* d_qkv, std::size_t sequence,
                             std::size_t kv_head, float* scratch);
  // Does `rounds` times one tile's multiply-adds in registers alone, and returns the number of operations done.
  double (*multiply_add_burst)(std::size_t rounds, float* sink);
};

struct KernelSet {
  std::string_view name;
  std::size_t tile_rows, tile_cols;

  ProductKernels f32, bf16;
  [[nodiscard]] const ProductKernels& in(Precision precision) const { return precision == Precision::f32 ? f32 : bf16; }

  // For a product of one row whose factors both have a depth stride of 1. Sums in kGroup lanes.
  void (*row_product)(const Product&, Range cols);
  // out = from[range], as f32.
  void (*widen)(const Weights& from, Range range, float* out);
  // out[range] = from[range], rounded as a factor is. The range's ends are even.
  void (*narrow)(const float* from, Range range, Bf16* out);
  void (*column_sums)(const float* in, std::size_t rows, std::size_t stride, Range cols, float* sums);

  void (*attention_last)(const AttentionShape&, const float* qkv, float* out, std::size_t head, float* scratch);

  void (*row_norm_forward)(const NormPass&, Range rows);
  void (*row_norm_backward_input)(const NormPass&, Range rows);
  void (*row_norm_backward_parameters)(const NormPass&, Range cols);
  void (*column_norm_forward)(const NormPass&, Range cols);
  void (*column_norm_backward)(const NormPass&, Range cols);
  void (*follow_statistics)(const NormPass&, Range cols, float* mean, float* variance);

  void (*add)(const float* a, const float* b, float* out, Range range);
  void (*swiglu_forward)(std::size_t width, const float* gate_up, float* hidden);
  void (*swiglu_backward)(std::size_t width, const float* gate_up, const float* d_hidden, float* d_gate_up);
  void (*rotate)(float* row, std::size_t heads, std::size_t half, const float* angles, float direction);

  // Replaces a row by scale * softmax(row), and returns the logarithm of the sum of its exponentials.
  double (*softmax)(float* row, std::size_t count, float scale);
  float (*sum_of_squares)(const float* values, std::size_t count);
  void (*adamw)(const AdamWFactors&, float* weight, float* first_moment, float* second_moment, const float* gradient,
                Range range);
};

// Null where this CPU or this build lacks the instruction set.
const KernelSet* avx512_bf16_kernels();
const KernelSet* avx512_kernels();
const KernelSet* avx2_kernels();
const KernelSet* neon_kernels();
const KernelSet* baseline_kernels();

const KernelSet& active_kernels();
void use_kernels(const KernelSet& set);

}  // namespace ckpt::kernels
