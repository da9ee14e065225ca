#include "trainer/model/decoder.h"

#include <algorithm>

#include "trainer/kernels/attention.h"
#include "trainer/kernels/elementwise.h"
#include "trainer/kernels/embedding.h"
#include "trainer/kernels/head_norm.h"
#include "trainer/kernels/parallel.h"

namespace ckpt {
namespace {

constexpr std::size_t kLongestRun = 192;

void project(const Linear& layer, std::size_t rows, const float* in, float* out, LinearExtras extras = {}) {
  if (rows == 1) return layer.forward_row(in, out, extras);
  layer.forward(rows, Precision::f32, in, out, extras);
}

}  // namespace

Decoder::Buffers Decoder::carve(const ModelConfig& config, std::uint64_t positions, Carver& carver) {
  const Size rows = std::min<std::uint64_t>(positions, kLongestRun);
  return {.cache = carver.take(Size(positions) * config.qkv_width() * config.layers),
          .stream = carver.take(rows * config.channels),
          .middle = carver.take(rows * config.channels),
          .narrow = carver.take(rows * std::max(config.channels, config.query_width())),
          .hidden = carver.take(rows * config.hidden),
          .gate_up = carver.take(rows * config.hidden * 2),
          .angles = carver.take(rows * config.head_size),
          .statistics = carver.take(Size(config.channels) * 2),
          .head_statistics = carver.take(rows * (config.heads + 2 * config.kv_heads) * 2),
          .logits = carver.take(config.vocab)};
}

std::uint64_t Decoder::working_bytes(const ModelConfig& config, std::uint64_t positions) {
  Carver counter;
  carve(config, std::min(positions, config.context), counter);
  return counter.bytes().saturated();
}

Result<Decoder> Decoder::create(const ModelConfig& config, const State& state, std::uint64_t positions) {
  Parameters parameters = CKPT_TRY(find_parameters(config, state));
  NormShape shape = CKPT_TRY(norm_shape(config, 1));
  Decoder decoder(config, std::min(positions, config.context), std::move(shape));
  decoder.parameters_ = std::move(parameters);
  decoder.memory_ =
      CKPT_TRY(allocate_for([&](Carver& carver) { decoder.buffers_ = carve(config, decoder.positions_, carver); }));
  return decoder;
}

std::span<float> Decoder::next_logits(std::span<const std::int32_t> tokens, std::uint64_t position) {
  const auto known = [&](std::int32_t token) { return static_cast<std::uint64_t>(token) < config_.vocab; };
  if (tokens.empty() || position > cached_positions_ || tokens.size() > positions_ - position ||
      !std::ranges::all_of(tokens, known)) {
    return {};
  }
  cached_positions_ = position + tokens.size();
  kernels::with_team([&] {
    for (; tokens.size() > kLongestRun; position += kLongestRun) {
      run_blocks(tokens.first(kLongestRun), position);
      tokens = tokens.subspan(kLongestRun);
    }
    run_blocks(tokens, position);
    normalise(parameters_.ln_f, buffers_.stream + (tokens.size() - 1) * config_.channels, 1);
    project(parameters_.head, 1, buffers_.narrow, buffers_.logits);
  });
  return {buffers_.logits, config_.vocab};
}

// Into `narrow`.
void Decoder::normalise(const NormParameters& parameters, const float* in, std::size_t rows) const {
  for (std::size_t at = 0; at < rows * config_.channels; at += config_.channels) {
    norm_forward({norm_shape_, in + at, parameters.weight.values, parameters.bias.values, buffers_.narrow + at,
                  buffers_.statistics, static_cast<float>(config_.norm_eps), parameters.running_mean,
                  parameters.running_variance});
  }
}

void Decoder::run_blocks(std::span<const std::int32_t> tokens, std::uint64_t position) const {
  const float* positions = nullptr;
  if (config_.is_llama_like()) {
    rotary_angles(config_.rope_theta, config_.rope_scaling, config_.head_size, position, tokens.size(),
                  buffers_.angles);
  } else {
    positions = parameters_.positions.values + position * config_.channels;
  }
  embedding_forward(tokens, tokens.size(), config_.channels, parameters_.tokens.stored, positions, buffers_.stream);
  for (std::size_t layer = 0; layer < config_.layers; ++layer) run_block(layer, tokens.size(), position);
}

void Decoder::run_block(std::size_t layer, std::size_t rows, std::uint64_t position) const {
  const BlockParameters& p = parameters_.blocks[layer];
  const Buffers& b = buffers_;
  const ModelConfig& c = config_;
  float* const cache = b.cache + layer * positions_ * c.qkv_width();
  float* const qkv = cache + position * c.qkv_width();

  normalise(p.ln_1, b.stream, rows);
  project(p.qkv, rows, b.narrow, qkv);
  if (c.has_head_norms()) {
    head_norm_forward({{1, rows, c.heads, c.head_size, c.kv_heads},
                       qkv,
                       p.query_scale.values,
                       p.key_scale.values,
                       qkv,
                       b.head_statistics,
                       static_cast<float>(c.norm_eps)});
  }
  if (c.is_llama_like()) rotate_forward({rows, rows, c.heads + c.kv_heads, c.head_size, c.qkv_width(), b.angles}, qkv);
  for (std::size_t row = 0; row < rows; ++row) {
    attention_last_position({1, position + row + 1, c.heads, c.head_size, c.kv_heads}, cache,
                            b.narrow + row * c.query_width());
  }
  project(p.attention_out, rows, b.narrow, b.middle, {.residual = b.stream});

  normalise(p.ln_2, b.middle, rows);
  if (c.is_llama_like()) {
    project(p.mlp_in, rows, b.narrow, b.gate_up);
    swiglu_forward(rows, c.hidden, b.gate_up, b.hidden);
  } else {
    project(p.mlp_in, rows, b.narrow, b.hidden, {.gelu = true});
  }
  project(p.mlp_out, rows, b.hidden, b.stream, {.residual = b.middle});
}

}  // namespace ckpt
