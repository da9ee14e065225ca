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
  const auto norm = [&] { return NormActivations{carver.take(stream), carver.take(stream), carver.take(statistics)}; };
  const auto block = [&] {
    BlockActivations buffers{
        .ln_1 = norm(),
        .qkv = carver.take(rows * config.qkv_width()),
        .attended = carver.take(rows * config.query_width()),
        .attention_statistics =
            carver.take(Size(passes.batch) * config.heads * attention_statistics_floats(passes.seq)),
        .ln_2 = norm(),
        .hidden = carver.take(rows * config.hidden),
        .inner = carver.take(rows * inner_width),
    };
    buffers.projected = config.has_head_norms() ? carver.take(rows * config.qkv_width()) : buffers.qkv;
    if (config.has_head_norms()) buffers.head_statistics = carver.take(rows * (config.heads + 2 * config.kv_heads) * 2);
    return buffers;
  };

  // A block's output may overwrite its input. The lowest block that must last can thus use the buffers of those below.
  Activations all{.blocks = {block()}};
  for (std::uint64_t layer = 1; layer < config.layers; ++layer) {
    const bool lasts = passes.purpose != Purpose::evaluate && layer > frozen_layers;
    all.blocks.push_back(lasts && passes.purpose == Purpose::train ? block() : all.blocks.front());
    if (lasts && passes.purpose == Purpose::recompute) all.blocks.back().ln_1.in = carver.take(stream);
  }
  all.ln_f = norm();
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
