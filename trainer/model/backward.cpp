// Transformer's backward pass. A gradient that nothing before it needs is not formed.
#include <algorithm>

#include "trainer/kernels/embedding.h"
#include "trainer/model/transformer.h"

namespace ckpt {

void Transformer::backward(Tokens inputs) {
  const Activations& a = activations_;
  const std::size_t top = config_.layers;
  const Parameter& head = parameters_.head.parts.front().weight;
  const LinearShape shape{rows(), config_.channels, config_.vocab, logit_stride(), passes_.precision};
  if (head.gradient != nullptr) linear_backward_weight(shape, a.logits, a.ln_f.out, head.gradient);
  if (!learns_before(top, kQkv)) return;
  linear_backward_input(shape, a.logits, head.values, a.d_narrow);
  backward_norm(parameters_.ln_f, a.ln_f, learns_before(top, kNorm1), false);
  for (std::size_t above = top; above > 0 && learns_before(above, kNorm1); --above) {
    // The shared buffers still hold the top block.
    if (passes_.purpose == Purpose::recompute && above != top) forward_block(above - 1, Mode::recomputing);
    backward_block(above - 1);
  }
  backward_embeddings(inputs);
}

// d_stream enters as the gradient of the block's output, and leaves as that of its input.
void Transformer::backward_block(std::size_t layer) {
  const BlockParameters& p = parameters_.blocks[layer];
  const BlockActivations& a = activations_.blocks[layer];
  const Activations& d = activations_;
  const bool llama = config_.is_llama_like();
  const auto if_needed = [&](Step step, float* d_in) { return learns_before(layer, step) ? d_in : nullptr; };

  if (a.rounded != nullptr) a.restore_rounded();
  backward_linear(p.mlp_out, a.hidden, d.d_stream, if_needed(kMlpOut, llama ? d.d_hidden : d.d_wide),
                  llama ? nullptr : a.inner);
  if (!learns_before(layer, kMlpOut)) return;
  if (llama) swiglu_backward(rows(), config_.hidden, a.inner, d.d_hidden, d.d_wide);
  backward_linear(p.mlp_in, a.ln_2.out, d.d_wide, if_needed(kMlpIn, d.d_narrow));
  backward_norm(p.ln_2, a.ln_2, learns_before(layer, kNorm2), true);

  backward_linear(p.attention_out, a.attended, d.d_stream, if_needed(kAttentionOut, d.d_narrow));
  if (!learns_before(layer, kAttentionOut)) return;
  attention_backward(attention(a), d.d_narrow, d.d_wide);
  if (llama) rotate_backward(rotation(), d.d_wide);
  if (config_.has_head_norms()) {
    head_norm_backward(head_norm(p, a), {d.d_wide, p.query_scale.gradient, p.key_scale.gradient, d.d_head_scales});
  }
  backward_linear(p.qkv, a.ln_1.out, d.d_wide, if_needed(kQkv, d.d_narrow));
  backward_norm(p.ln_1, a.ln_1, learns_before(layer, kNorm1), true);
}

void Transformer::backward_embeddings(Tokens inputs) {
  const std::size_t c = config_.channels;
  if (float* const gradient = parameters_.tokens.gradient) {
    // A tied head has just written the whole gradient.
    if (!config_.tied) {
      for (const std::int32_t token : last_inputs_) std::fill_n(gradient + token * c, c, 0.0F);
      last_inputs_.assign(inputs.begin(), inputs.end());
    }
    embedding_backward_tokens(inputs, c, activations_.d_stream, gradient, passes_.padding);
  }
  // The positions beyond seq keep the zeros that the arena starts with.
  if (float* const gradient = parameters_.positions.gradient) {
    embedding_backward_positions(passes_.batch, passes_.seq, c, activations_.d_stream, gradient);
  }
}

// From d_narrow into d_stream.
void Transformer::backward_norm(const NormParameters& parameters, const NormActivations& activations, bool passes_on,
                                bool adds) {
  if (!passes_on && !parameters.learns()) return;
  norm_backward(norm(parameters, activations), {.d_out = activations_.d_narrow,
                                                .d_in = passes_on ? activations_.d_stream : nullptr,
                                                .d_weight = parameters.weight.gradient,
                                                .d_bias = parameters.bias.gradient,
                                                .adds_to_d_in = adds});
}

// A null d_in is not formed.
void Transformer::backward_linear(const Linear& layer, const float* in, const float* d_out, float* d_in,
                                  const float* in_slope) const {
  for (const Linear::Part& part : layer.parts) {
    const LinearShape shape{rows(), layer.inputs, part.outputs, layer.outputs, passes_.precision};
    const float* const d_part = d_out + part.first;
    if (part.weight.gradient != nullptr) {
      linear_backward_weight(shape, d_part, in, part.weight.gradient, part.bias.gradient);
    } else if (part.bias.gradient != nullptr) {
      linear_backward_bias(shape, d_part, part.bias.gradient);
    }
    if (d_in != nullptr) linear_backward_input(shape, d_part, part.weight.values, d_in, {in_slope, part.first != 0});
  }
}

}  // namespace ckpt
