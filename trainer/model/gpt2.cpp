#include "trainer/model/gpt2.h"

#include <algorithm>
#include <limits>

#include "trainer/kernels/adamw.h"
#include "trainer/kernels/embedding.h"
#include "trainer/kernels/parallel.h"
#include "trainer/kernels/softmax.h"

namespace ckpt {
namespace {

// In model order, so that the gradient's norm does not depend on the order of the plan.
std::vector<std::span<float>> carve_gradients(const State& state, std::span<const std::size_t> storages,
                                              Carver& carver) {
  std::vector<std::span<float>> gradients(state.plan().size());
  for (const std::size_t storage : storages) {
    if (state.plan()[storage].role != Role::trainable) continue;
    const std::size_t count = state.floats(storage).size();
    if (float* const memory = carver.take(count)) gradients[storage] = {memory, count};
  }
  return gradients;
}

std::size_t count_frozen_layers(const Parameters& parameters) {
  if (parameters.tokens.gradient != nullptr || parameters.positions.gradient != nullptr) return 0;
  const auto learns = [](const BlockParameters& block) {
    const auto all = {block.ln_1, block.qkv, block.attention_out, block.ln_2, block.mlp_in, block.mlp_out};
    return std::any_of(all.begin(), all.end(), [](const Affine& affine) {
      return affine.weight.gradient != nullptr || affine.bias.gradient != nullptr;
    });
  };
  return std::find_if(parameters.blocks.begin(), parameters.blocks.end(), learns) - parameters.blocks.begin();
}

void backward_linear(const LinearShape& shape, const Affine& layer, const float* in, const float* d_out, float* d_in,
                     const float* in_slope = nullptr) {
  if (layer.weight.gradient != nullptr) {
    linear_backward_weight(shape, d_out, in, layer.weight.gradient, layer.bias.gradient);
  } else if (layer.bias.gradient != nullptr) {
    linear_backward_bias(shape, d_out, layer.bias.gradient);
  }
  linear_backward_input(shape, d_out, layer.weight.values, d_in, {in_slope});
}

}  // namespace

std::uint64_t Gpt2::working_bytes(const ModelConfig& config, std::uint64_t batch, std::uint64_t seq) {
  if (!check_config(config)) return std::numeric_limits<std::uint64_t>::max();
  Carver counter;
  for (const ParameterSpec& spec : parameter_specs(config)) counter.take(Size::product(spec.shape));
  static_cast<void>(carve_activations(config, batch, seq, counter));
  return (counter.bytes() + Gpt2Decoder::working_bytes(config)).saturated();
}

Result<Gpt2> Gpt2::create(const ModelConfig& config, const State& state, std::uint64_t batch, std::uint64_t seq) {
  CKPT_TRY(check_config(config));
  if (batch == 0 || seq == 0) return fail(Code::BadUsage, "--batch and --seq must be at least 1.");
  if (seq > config.context) {
    return fail(Code::BadUsage, "--seq {} is beyond the model's context of {} tokens.", seq, config.context);
  }
  const std::vector<std::size_t> storages = CKPT_TRY(find_parameters(config, state));
  Gpt2Decoder decoder = CKPT_TRY(Gpt2Decoder::create(config, state));
  Gpt2 model(config, batch, seq, std::move(decoder));

  Carver gradient_counter;
  carve_gradients(state, storages, gradient_counter);
  model.gradient_memory_ = CKPT_TRY(Arena::allocate(gradient_counter.bytes().saturated()));
  Carver gradient_carver(model.gradient_memory_);
  model.gradients_ = carve_gradients(state, storages, gradient_carver);

  Carver activation_counter;
  static_cast<void>(carve_activations(config, batch, seq, activation_counter));
  model.activation_memory_ = CKPT_TRY(Arena::allocate(activation_counter.bytes().saturated()));
  Carver activation_carver(model.activation_memory_);
  model.activations_ = carve_activations(config, batch, seq, activation_carver);

  model.parameters_ = view_parameters(config, state, storages, model.gradients_);
  model.frozen_layers_ = count_frozen_layers(model.parameters_);
  return model;
}

float Gpt2::loss(Tokens inputs, Tokens targets) { return run(inputs, targets, false); }

float Gpt2::loss_and_gradients(Tokens inputs, Tokens targets) { return run(inputs, targets, true); }

std::span<const float> Gpt2::logits(Tokens inputs) {
  if (!is_batch(inputs)) return {};
  kernels::with_team([&] { forward(inputs, false); });
  return {activations_.logits, inputs.size() * logit_stride()};
}

std::span<const float> Gpt2::gradient(std::size_t storage_index) const {
  return storage_index < gradients_.size() ? gradients_[storage_index] : std::span<float>();
}

// The gaps between gradients, and the positions beyond seq, keep the zeros that the arena starts with.
float Gpt2::gradient_norm() const { return euclidean_norm(gradient_memory_.as<float>()); }

bool Gpt2::is_batch(Tokens tokens) const {
  const auto known = [&](std::int32_t token) { return static_cast<std::uint64_t>(token) < config_.vocab; };
  return tokens.size() == batch_ * seq_ && std::all_of(tokens.begin(), tokens.end(), known);
}

LinearShape Gpt2::linear(std::size_t inputs_in_channels, std::size_t outputs_in_channels) const {
  return {batch_ * seq_, inputs_in_channels * config_.channels, outputs_in_channels * config_.channels};
}

LinearShape Gpt2::head() const { return {batch_ * seq_, config_.channels, config_.vocab, logit_stride()}; }

LayerNorm Gpt2::norm(const Affine& parameters, const NormActivations& activations) const {
  return {.rows = batch_ * seq_,
          .channels = config_.channels,
          .in = activations.in,
          .weight = parameters.weight.values,
          .bias = parameters.bias.values,
          .out = activations.out,
          .statistics = activations.statistics};
}

Attention Gpt2::attention(const BlockActivations& activations) const {
  return {{batch_, seq_, config_.heads, config_.channels / config_.heads},
          activations.qkv,
          activations.attended,
          activations.attention_statistics};
}

float Gpt2::run(Tokens inputs, Tokens targets, bool with_gradients) {
  if (!is_batch(inputs) || !is_batch(targets)) return std::numeric_limits<float>::quiet_NaN();
  float mean = 0;
  kernels::with_team([&] {
    forward(inputs, with_gradients);
    mean = cross_entropy(activations_.logits, config_.vocab, logit_stride(), targets, activations_.row_losses);
    if (with_gradients) backward(inputs);
  });
  return mean;
}

void Gpt2::forward(Tokens inputs, bool keeps_slopes) {
  embedding_forward(inputs, seq_, config_.channels, parameters_.tokens.values, parameters_.positions.values,
                    activations_.blocks.front().ln_1.in);
  for (std::size_t layer = 0; layer < config_.layers; ++layer) forward_block(layer, keeps_slopes);
  layer_norm_forward(norm(parameters_.ln_f, activations_.ln_f));
  linear_forward(head(), activations_.ln_f.out, parameters_.tokens.values, activations_.logits);
}

void Gpt2::backward(Tokens inputs) {
  const Activations& a = activations_;
  backward_linear(head(), {.weight = parameters_.tokens}, a.ln_f.out, a.logits, a.d_narrow);
  backward_norm(parameters_.ln_f, a.ln_f, false);
  for (std::size_t layer = config_.layers; layer > frozen_layers_; --layer) backward_block(layer - 1);
  if (float* const gradient = parameters_.tokens.gradient) {
    embedding_backward_tokens(inputs, config_.channels, a.d_stream, gradient);
  }
  if (float* const gradient = parameters_.positions.gradient) {
    embedding_backward_positions(batch_, seq_, config_.channels, a.d_stream, gradient);
  }
}

void Gpt2::forward_block(std::size_t layer, bool keeps_slopes) {
  const BlockParameters& p = parameters_.blocks[layer];
  const BlockActivations& a = activations_.blocks[layer];
  float* const out = layer + 1 < config_.layers ? activations_.blocks[layer + 1].ln_1.in : activations_.ln_f.in;

  layer_norm_forward(norm(p.ln_1, a.ln_1));
  linear_forward(linear(1, 3), a.ln_1.out, p.qkv.weight.values, a.qkv, {.bias = p.qkv.bias.values});
  attention_forward(attention(a));
  linear_forward(linear(1, 1), a.attended, p.attention_out.weight.values, a.ln_2.in,
                 {.bias = p.attention_out.bias.values, .residual = a.ln_1.in});

  layer_norm_forward(norm(p.ln_2, a.ln_2));
  linear_forward(linear(1, 4), a.ln_2.out, p.mlp_in.weight.values, a.hidden,
                 {.bias = p.mlp_in.bias.values, .gelu = true, .gelu_slope = keeps_slopes ? a.hidden_slope : nullptr});
  linear_forward(linear(4, 1), a.hidden, p.mlp_out.weight.values, out,
                 {.bias = p.mlp_out.bias.values, .residual = a.ln_2.in});
}

// d_stream enters as the gradient of the block's output, and leaves as that of its input.
void Gpt2::backward_block(std::size_t layer) {
  const BlockParameters& p = parameters_.blocks[layer];
  const BlockActivations& a = activations_.blocks[layer];
  float* const d_stream = activations_.d_stream;
  float* const d_narrow = activations_.d_narrow;
  float* const d_wide = activations_.d_wide;

  backward_linear(linear(4, 1), p.mlp_out, a.hidden, d_stream, d_wide, a.hidden_slope);
  backward_linear(linear(1, 4), p.mlp_in, a.ln_2.out, d_wide, d_narrow);
  backward_norm(p.ln_2, a.ln_2, true);

  backward_linear(linear(1, 1), p.attention_out, a.attended, d_stream, d_narrow);
  attention_backward(attention(a), d_narrow, d_wide);
  backward_linear(linear(1, 3), p.qkv, a.ln_1.out, d_wide, d_narrow);
  backward_norm(p.ln_1, a.ln_1, true);
}

// From d_narrow into d_stream.
void Gpt2::backward_norm(const Affine& parameters, const NormActivations& activations, bool adds_to_stream) {
  layer_norm_backward(norm(parameters, activations), {.d_out = activations_.d_narrow,
                                                      .d_in = activations_.d_stream,
                                                      .d_weight = parameters.weight.gradient,
                                                      .d_bias = parameters.bias.gradient,
                                                      .adds_to_d_in = adds_to_stream});
}

}  // namespace ckpt
