// A model a token at a time, with a cache of the earlier positions' keys and values. It only reads the State.
#pragma once

#include <cstdint>
#include <span>

#include "trainer/model/carver.h"
#include "trainer/model/parameters.h"

namespace ckpt {

class Decoder {
 public:
  // It saturates. The cache becomes resident only as far as positions are used.
  [[nodiscard]] static std::uint64_t working_bytes(const ModelConfig& config, std::uint64_t positions);

  // For at most `positions` tokens, or the model's context if that is less. The State's memory must outlive it.
  [[nodiscard]] static Result<Decoder> create(const ModelConfig& config, const State& state, std::uint64_t positions);

  [[nodiscard]] std::uint64_t positions() const { return positions_; }

  // The logits of what follows `tokens`, the first of which is at `position`; the caller may change them until the next
  // call. The earlier positions are those of the calls before, so start again from 0 once the weights change. A run of
  // tokens is much faster than the same one by one, and differs in the last bits. Empty if there is no token or an
  // unknown one, if they pass positions(), or if they leave a gap.
  [[nodiscard]] std::span<float> next_logits(std::span<const std::int32_t> tokens, std::uint64_t position);

 private:
  // All but the cache and the logits have a row for each token of a run.
  struct Buffers {
    float* cache;  // [layers, positions, qkv_width]
    float *stream, *middle, *narrow, *hidden, *gate_up, *angles, *statistics, *head_statistics, *logits;
  };

  Decoder(const ModelConfig& config, std::uint64_t positions, NormShape norm_shape)
      : config_(config), positions_(positions), norm_shape_(std::move(norm_shape)) {}
  static Buffers carve(const ModelConfig& config, std::uint64_t positions, Carver& carver);
  void normalise(const NormParameters& parameters, const float* in, std::size_t rows) const;
  void run_blocks(std::span<const std::int32_t> tokens, std::uint64_t position) const;
  void run_block(std::size_t layer, std::size_t rows, std::uint64_t position) const;

  ModelConfig config_;
  std::uint64_t positions_;
  NormShape norm_shape_;  // of one token
  Parameters parameters_;
  Arena memory_;
  Buffers buffers_{};
  std::uint64_t cached_positions_ = 0;
};

}  // namespace ckpt
