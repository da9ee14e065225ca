// What a training step keeps between its forward and backward passes. There is a row for each token of the batch, and c
// is the number of channels.
#pragma once

#include <vector>

#include "trainer/model/carver.h"
#include "trainer/model/config.h"

namespace ckpt {

struct NormActivations {
  float* in;          // [rows, c]: the residual stream at this point
  float* out;         // [rows, c]
  float* statistics;  // [rows, 2]
};

struct BlockActivations {
  NormActivations ln_1;
  float* qkv;                   // [rows, 3c]
  float* attended;              // [rows, c]
  float* attention_statistics;  // see Attention
  NormActivations ln_2;
  float* hidden;        // [rows, 4c], after GELU
  float* hidden_slope;  // [rows, 4c], GELU's derivative
};

struct Activations {
  std::vector<BlockActivations> blocks;
  NormActivations ln_f;
  std::uint64_t logit_stride;  // the vocabulary, in whole cache lines
  float* logits;               // [rows, logit_stride]; the loss replaces them by their gradient
  float* row_losses;           // [rows]

  // All layers share the backward pass's buffers.
  float* d_stream;  // [rows, c]
  float* d_narrow;  // [rows, c]
  float* d_wide;    // [rows, 4c]
};

[[nodiscard]] Activations carve_activations(const ModelConfig& config, std::uint64_t batch, std::uint64_t seq,
                                            Carver& carver);

}  // namespace ckpt
