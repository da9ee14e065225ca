#include "trainer/model/activations.h"

#include <algorithm>

#include "trainer/kernels/attention.h"

namespace ckpt {

Activations carve_activations(const ModelConfig& config, const Passes& passes, std::uint64_t frozen_layers,
                              Carver& carver) {
  const bool llama = config.is_llama_like();
  const Size rows = Size(passes.batch) * passes.seq;
  const Size stream = rows * config.channels;
  const Size statistics = (config.norm == NormKind::batch ? Size(config.channels) : rows * config.norm_groups) * 2;
  const std::uint64_t inner_width = llama ? 2 * config.hidden : config.hidden;
  const bool rounds = passes.precision == Precision::bf16 && passes.purpose != Purpose::evaluate;
  const auto working_buffers = [&] {
    const std::uint64_t start_bytes = carver.bytes().saturated();
    BlockActivations buffers{.ln_1 = {.out = carver.take(stream)},
                             .qkv = carver.take(rows * config.qkv_width()),
                             .attended = carver.take(rows * config.query_width()),
                             .ln_2 = {.out = carver.take(stream)},
                             .hidden = carver.take(rows * config.hidden),
                             .inner = carver.take(rows * inner_width)};
    buffers.projected = config.has_head_norms() ? carver.take(rows * config.qkv_width()) : buffers.qkv;
    buffers.floats = (carver.bytes().saturated() - start_bytes) / sizeof(float);
    return buffers;
  };
  const auto block = [&](BlockActivations buffers) {
    for (NormActivations* const norm : {&buffers.ln_1, &buffers.ln_2}) {
      norm->in = carver.take(stream);
      norm->statistics = carver.take(statistics);
    }
    buffers.attention_statistics =
        carver.take(Size(passes.batch) * config.heads * attention_statistics_floats(passes.seq));
    if (config.has_head_norms()) buffers.head_statistics = carver.take(rows * (config.heads + 2 * config.kv_heads) * 2);
    if (rounds) buffers.rounded = reinterpret_cast<Bf16*>(carver.take(buffers.floats / 2));
    return buffers;
  };

  // A block's output may overwrite its input. The lowest block that must last can thus use the buffers of those below.
  Activations all{.blocks = {block(working_buffers())}};
  for (std::uint64_t layer = 1; layer < config.layers; ++layer) {
    const bool lasts = passes.purpose != Purpose::evaluate && layer > frozen_layers;
    const BlockActivations lowest = all.blocks.front();
    all.blocks.push_back(lasts && passes.purpose == Purpose::train ? block(rounds ? lowest : working_buffers())
                                                                   : lowest);
    if (lasts && passes.purpose == Purpose::recompute) all.blocks.back().ln_1.in = carver.take(stream);
  }
  all.ln_f = {carver.take(stream), carver.take(stream), carver.take(statistics)};
  all.logit_stride = units_in(config.vocab, kLineFloats) * kLineFloats;
  all.logits = carver.take(rows * all.logit_stride);
  all.row_losses = carver.take(rows);
  if (llama) all.angles = carver.take(Size(passes.seq) * config.head_size);
  if (passes.purpose == Purpose::evaluate) return all;

  all.d_stream = carver.take(stream);
  all.d_narrow = carver.take(rows * std::max(config.channels, config.query_width()));
  all.d_wide = carver.take(rows * std::max(inner_width, config.qkv_width()));
  if (llama) all.d_hidden = carver.take(rows * config.hidden);
  if (config.has_head_norms()) all.d_head_scales = carver.take(config.qkv_width());
  return all;
}

}  // namespace ckpt
