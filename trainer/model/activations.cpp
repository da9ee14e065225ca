#include "trainer/model/activations.h"

#include "trainer/kernels/attention.h"

namespace ckpt {

Activations carve_activations(const ModelConfig& config, std::uint64_t batch, std::uint64_t seq, Carver& carver) {
  const Size rows = Size(batch) * seq;
  const Size stream = rows * config.channels;
  const auto norm = [&] { return NormActivations{carver.take(stream), carver.take(stream), carver.take(rows * 2)}; };

  Activations all{};
  for (std::uint64_t layer = 0; layer < config.layers; ++layer) {
    all.blocks.push_back({
        .ln_1 = norm(),
        .qkv = carver.take(stream * 3),
        .attended = carver.take(stream),
        .attention_statistics = carver.take(Size(batch) * config.heads * attention_statistics_floats(seq)),
        .ln_2 = norm(),
        .hidden = carver.take(stream * 4),
        .hidden_slope = carver.take(stream * 4),
    });
  }
  all.ln_f = norm();
  all.logit_stride = units_in(config.vocab, kLineFloats) * kLineFloats;
  all.logits = carver.take(rows * all.logit_stride);
  all.row_losses = carver.take(rows);
  all.d_stream = carver.take(stream);
  all.d_narrow = carver.take(stream);
  all.d_wide = carver.take(stream * 4);
  return all;
}

}  // namespace ckpt
