// GPT-2 one token at a time, with a cache of the earlier positions' keys and values. It only reads the State.
#pragma once

#include <cstdint>
#include <span>

#include "trainer/model/carver.h"
#include "trainer/model/parameters.h"

namespace ckpt {

class Gpt2Decoder {
 public:
  // It saturates. The cache becomes resident only as far as positions are used.
  [[nodiscard]] static std::uint64_t working_bytes(const ModelConfig& config);

  // The State's memory must outlive the decoder.
  [[nodiscard]] static Result<Gpt2Decoder> create(const ModelConfig& config, const State& state);

  // The distribution of the token after `token`, until the next call. The earlier positions are those of the calls
  // before, so start again from 0 once the weights change. Empty if the token is unknown, or if the position is beyond
  // the context or leaves a gap.
  [[nodiscard]] std::span<const float> next_probabilities(std::int32_t token, std::uint64_t position);

 private:
  struct Buffers {
    float* cache;  // [layers, context, 3 channels]
    float *stream, *middle, *narrow, *wide, *probabilities;
  };

  Gpt2Decoder() = default;
  static Buffers carve(const ModelConfig& config, Carver& carver);
  void normalise(const Affine& parameters, const float* in) const;
  void run_block(std::size_t layer, std::uint64_t position) const;

  ModelConfig config_;
  Parameters parameters_;
  Arena memory_;
  Buffers buffers_{};
  std::uint64_t cached_positions_ = 0;
};

}  // namespace ckpt
