#include "trainer/model/decoder.h"

#include <array>

#include "trainer/kernels/attention.h"
#include "trainer/kernels/embedding.h"
#include "trainer/kernels/layer_norm.h"
#include "trainer/kernels/linear.h"
#include "trainer/kernels/parallel.h"
#include "trainer/kernels/softmax.h"

namespace ckpt {

Gpt2Decoder::Buffers Gpt2Decoder::carve(const ModelConfig& config, Carver& carver) {
  const Size channels = config.channels;
  return {.cache = carver.take(channels * 3 * config.context * config.layers),
          .stream = carver.take(channels),
          .middle = carver.take(channels),
          .narrow = carver.take(channels),
          .wide = carver.take(channels * 4),
          .probabilities = carver.take(config.vocab)};
}

std::uint64_t Gpt2Decoder::working_bytes(const ModelConfig& config) {
  Carver counter;
  carve(config, counter);
  return counter.bytes().saturated();
}

Result<Gpt2Decoder> Gpt2Decoder::create(const ModelConfig& config, const State& state) {
  CKPT_TRY(check_config(config));
  const std::vector<std::size_t> storages = CKPT_TRY(find_parameters(config, state));
  Gpt2Decoder decoder;
  decoder.config_ = config;
  decoder.parameters_ = view_parameters(config, state, storages, {});
  decoder.memory_ = CKPT_TRY(Arena::allocate(working_bytes(config)));
  Carver carver(decoder.memory_);
  decoder.buffers_ = carve(config, carver);
  return decoder;
}

std::span<const float> Gpt2Decoder::next_probabilities(std::int32_t token, std::uint64_t position) {
  const bool known = static_cast<std::uint64_t>(token) < config_.vocab;
  if (!known || position >= config_.context || position > cached_positions_) return {};
  cached_positions_ = position + 1;

  const std::size_t c = config_.channels;
  embedding_forward({&token, 1}, 1, c, parameters_.tokens.values, parameters_.positions.values + position * c,
                    buffers_.stream);
  const std::span<float> probabilities(buffers_.probabilities, config_.vocab);
  kernels::with_team([&] {
    for (std::size_t layer = 0; layer < config_.layers; ++layer) run_block(layer, position);
    normalise(parameters_.ln_f, buffers_.stream);
    linear_forward_row(c, config_.vocab, buffers_.narrow, parameters_.tokens.values, probabilities.data());
  });
  softmax(probabilities);
  return probabilities;
}

// Into `narrow`.
void Gpt2Decoder::normalise(const Affine& parameters, const float* in) const {
  std::array<float, 2> statistics{};
  layer_norm_forward(
      {1, config_.channels, in, parameters.weight.values, parameters.bias.values, buffers_.narrow, statistics.data()});
}

void Gpt2Decoder::run_block(std::size_t layer, std::uint64_t position) const {
  const BlockParameters& p = parameters_.blocks[layer];
  const Buffers& b = buffers_;
  const std::size_t c = config_.channels;
  float* const qkv = b.cache + layer * config_.context * 3 * c;

  normalise(p.ln_1, b.stream);
  linear_forward_row(c, 3 * c, b.narrow, p.qkv.weight.values, qkv + position * 3 * c, {.bias = p.qkv.bias.values});
  attention_last_position({1, position + 1, config_.heads, c / config_.heads}, qkv, b.narrow);
  linear_forward_row(c, c, b.narrow, p.attention_out.weight.values, b.middle,
                     {.bias = p.attention_out.bias.values, .residual = b.stream});

  normalise(p.ln_2, b.middle);
  linear_forward_row(c, 4 * c, b.narrow, p.mlp_in.weight.values, b.wide, {.bias = p.mlp_in.bias.values, .gelu = true});
  linear_forward_row(4 * c, c, b.wide, p.mlp_out.weight.values, b.stream,
                     {.bias = p.mlp_out.bias.values, .residual = b.middle});
}

}  // namespace ckpt
