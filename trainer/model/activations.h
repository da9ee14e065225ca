// What a pass keeps for the backward pass, or merely works in. There is a row for each token of the batch, and c is the
// number of channels.
#pragma once

#include <optional>
#include <vector>

#include "trainer/kernels/elementwise.h"
#include "trainer/kernels/precision.h"
#include "trainer/model/carver.h"
#include "trainer/model/config.h"

namespace ckpt {

enum class Purpose : std::uint8_t {
  evaluate,   // no backward pass
  train,      // it keeps all that the backward pass reads
  recompute,  // it keeps each block's input, and the backward pass forms the rest again, to the same bytes
};

struct Passes {
  std::uint64_t batch, seq;
  Purpose purpose = Purpose::train;
  std::optional<std::uint64_t> padding;  // the row of the token table that a lookup gives no gradient
  Precision precision = Precision::f32;
};

struct NormActivations {
  float* in;   // [rows, c]: the residual stream at this point
  float* out;  // [rows, c]
  float* statistics;
};

struct BlockActivations {
  NormActivations ln_1;
  float* projected;             // [rows, qkv_width], before the heads' norms if there are any; else qkv itself
  float* head_statistics;       // see HeadNorm
  float* qkv;                   // [rows, qkv_width]
  float* attended;              // [rows, query_width]
  float* attention_statistics;  // see Attention
  NormActivations ln_2;
  float* hidden;  // [rows, hidden], after GELU or SwiGLU
  float* inner;   // GELU's derivative, [rows, hidden]; or SwiGLU's input, [rows, 2 hidden]

  // All but the residual stream and the statistics lies in one stretch of floats from ln_1.out on. In bf16 the blocks
  // share that, and each keeps a rounded copy for the backward pass.
  std::size_t floats;
  Bf16* rounded;

  void keep_rounded() const { narrow_to_bf16({ln_1.out, floats}, rounded); }
  void restore_rounded() const { widen_from_bf16(rounded, {ln_1.out, floats}); }
};

struct Activations {
  std::vector<BlockActivations> blocks;  // those that need not last share their buffers
  NormActivations ln_f;
  std::uint64_t logit_stride;  // the vocabulary, in whole cache lines
  float* logits;               // [rows, logit_stride]; the loss replaces them by their gradient
  float* row_losses;           // [rows]
  float* angles;               // [seq, head_size], for rotary positions

  // All layers share the backward pass's buffers.
  float* d_stream;       // [rows, c]
  float* d_narrow;       // [rows, c or query_width]
  float* d_wide;         // like qkv or `inner`
  float* d_hidden;       // [rows, hidden], for SwiGLU
  float* d_head_scales;  // [qkv_width], for the heads' norms
};

// No backward pass reaches the first `frozen_layers` blocks.
[[nodiscard]] Activations carve_activations(const ModelConfig& config, const Passes& passes,
                                            std::uint64_t frozen_layers, Carver& carver);

}  // namespace ckpt
