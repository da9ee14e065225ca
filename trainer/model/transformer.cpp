// Making a model, and its forward pass. The backward pass is in backward.cpp.
#include "trainer/model/transformer.h"

#include <algorithm>
#include <limits>
#include <set>

#include "trainer/kernels/embedding.h"
#include "trainer/kernels/parallel.h"
#include "trainer/kernels/softmax.h"

namespace ckpt {
namespace {

std::vector<std::span<float>> carve_gradients(const Plan& plan, Purpose purpose, Carver& carver) {
  std::vector<std::span<float>> gradients(plan.size());
  for (std::size_t storage = 0; storage < plan.size(); ++storage) {
    if (plan[storage].role != Role::trainable || purpose == Purpose::evaluate) continue;
    const Size count = Size::product(plan[storage].shape);
    if (float* const memory = carver.take(count)) gradients[storage] = {memory, count.saturated()};
  }
  return gradients;
}

// The blocks in and below which nothing learns.
std::uint64_t count_frozen_layers(const ModelConfig& config, const Plan& plan) {
  std::set<std::string_view> learners;
  for (const Storage& storage : plan) {
    if (storage.role == Role::trainable) learners.insert(storage.name);
  }
  std::uint64_t passed = 0;
  for (const ModelTensor& tensor : model_tensors(config)) {
    const std::optional<std::uint64_t> layer = split_at_number(tensor.name).number;
    if (learners.contains(tensor.name)) return layer.value_or(passed);
    if (layer) passed = *layer + 1;
  }
  return passed;
}

}  // namespace

std::uint64_t Transformer::working_bytes(const ModelConfig& config, const Plan& plan, const Passes& passes) {
  Carver counter;
  carve_gradients(plan, passes.purpose, counter);
  std::ignore = carve_activations(config, passes, count_frozen_layers(config, plan), counter);
  return counter.bytes().saturated();
}

Result<Transformer> Transformer::create(const ModelConfig& config, const State& state, const Passes& passes) {
  CKPT_TRY(check_config(config));
  if (passes.batch == 0 || passes.seq == 0) return fail(Code::BadUsage, "--batch and --seq must be at least 1.");
  CKPT_TRY(check_seq(passes.seq, config.context));
  const std::uint64_t rows = (Size(passes.batch) * passes.seq).saturated();
  if (config.norm == NormKind::batch && rows == 1 && passes.purpose != Purpose::evaluate) {
    return fail(Code::ShapeMismatch, "batch norm needs more than one token in a batch. Raise --batch or --seq.");
  }
  if (!(Size(rows) * config.channels).at_most(std::uint64_t{1} << 48)) {
    return fail(Code::OutOfMemory, "a batch of {} x {} tokens fits no memory.", passes.batch, passes.seq);
  }
  NormShape shape = CKPT_TRY(norm_shape(config, rows));
  Transformer model(config, passes, std::move(shape));
  model.gradient_memory_ = CKPT_TRY(
      allocate_for([&](Carver& carver) { model.gradients_ = carve_gradients(state.plan(), passes.purpose, carver); }));
  const std::size_t gradients = passes.purpose == Purpose::evaluate ? 0 : model.gradients_.size();
  model.parameters_ = CKPT_TRY(find_parameters(config, state, std::span(model.gradients_).first(gradients)));
  model.first_learner_ = model.find_first_learner();
  const std::uint64_t frozen_layers = count_frozen_layers(config, state.plan());
  model.activation_memory_ = CKPT_TRY(allocate_for(
      [&](Carver& carver) { model.activations_ = carve_activations(config, passes, frozen_layers, carver); }));
  if (config.is_llama_like()) {
    rotary_angles(config.rope_theta, config.rope_scaling, config.head_size, 0, passes.seq, model.activations_.angles);
  }
  const auto follow = [&](const NormParameters& norm) {
    for (float* const stored : {norm.running_mean, norm.running_variance}) {
      if (stored != nullptr) model.running_.push_back({stored, {stored, stored + config.channels}});
    }
  };
  for (const BlockParameters& block : model.parameters_.blocks) {
    follow(block.ln_1);
    follow(block.ln_2);
  }
  follow(model.parameters_.ln_f);
  return model;
}

std::size_t Transformer::find_first_learner() const {
  std::vector<bool> learns{parameters_.tokens.gradient != nullptr || parameters_.positions.gradient != nullptr};
  for (const BlockParameters& p : parameters_.blocks) {
    const bool scales_learn = p.query_scale.gradient != nullptr || p.key_scale.gradient != nullptr;
    learns.insert(learns.end(), {p.ln_1.learns(), p.qkv.learns() || scales_learn, p.attention_out.learns(),
                                 p.ln_2.learns(), p.mlp_in.learns(), p.mlp_out.learns()});
  }
  learns.push_back(parameters_.ln_f.learns());
  return std::find(learns.begin(), learns.end(), true) - learns.begin();
}

float Transformer::loss(Tokens inputs, Tokens targets) { return run(inputs, targets, Mode::evaluating); }

float Transformer::loss_and_gradients(Tokens inputs, Tokens targets) { return run(inputs, targets, Mode::training); }

std::span<const float> Transformer::logits(Tokens inputs) {
  if (!is_batch(inputs)) return {};
  kernels::with_team([&] { forward(inputs, Mode::evaluating); });
  return {activations_.logits, inputs.size() * logit_stride()};
}

void Transformer::store_running_statistics() const {
  for (const RunningStatistic& statistic : running_) std::ranges::copy(statistic.moved, statistic.stored);
}

bool Transformer::is_batch(Tokens tokens) const {
  const auto known = [&](std::int32_t token) { return static_cast<std::uint64_t>(token) < config_.vocab; };
  return tokens.size() == rows() && std::all_of(tokens.begin(), tokens.end(), known);
}

Norm Transformer::norm(const NormParameters& parameters, const NormActivations& activations) const {
  return {.shape = norm_shape_,
          .in = activations.in,
          .weight = parameters.weight.values,
          .bias = parameters.bias.values,
          .out = activations.out,
          .statistics = activations.statistics,
          .eps = static_cast<float>(config_.norm_eps)};
}

Attention Transformer::attention(const BlockActivations& activations) const {
  return {{passes_.batch, passes_.seq, config_.heads, config_.head_size, config_.kv_heads},
          activations.qkv,
          activations.attended,
          activations.attention_statistics,
          passes_.precision};
}

HeadNorm Transformer::head_norm(const BlockParameters& parameters, const BlockActivations& activations) const {
  return {.shape = attention(activations).shape,
          .in = activations.projected,
          .query_weight = parameters.query_scale.values,
          .key_weight = parameters.key_scale.values,
          .out = activations.qkv,
          .statistics = activations.head_statistics,
          .eps = static_cast<float>(config_.norm_eps)};
}

Rotation Transformer::rotation() const {
  return {rows(),
          passes_.seq,
          config_.heads + config_.kv_heads,
          config_.head_size,
          config_.qkv_width(),
          activations_.angles};
}

float Transformer::run(Tokens inputs, Tokens targets, Mode mode) {
  if (!is_batch(inputs) || !is_batch(targets)) return std::numeric_limits<float>::quiet_NaN();
  float mean = 0;
  kernels::with_team([&] {
    forward(inputs, mode);
    mean = cross_entropy(activations_.logits, config_.vocab, logit_stride(), targets, activations_.row_losses);
    if (mode == Mode::training) backward(inputs);
  });
  return mean;
}

void Transformer::forward(Tokens inputs, Mode mode) {
  next_running_ = 0;
  embedding_forward(inputs, passes_.seq, config_.channels, parameters_.tokens.stored, parameters_.positions.values,
                    activations_.blocks.front().ln_1.in);
  for (std::size_t layer = 0; layer < config_.layers; ++layer) forward_block(layer, mode);
  forward_norm(parameters_.ln_f, activations_.ln_f, mode);
  linear_forward({rows(), config_.channels, config_.vocab, logit_stride(), passes_.precision}, activations_.ln_f.out,
                 parameters_.head.parts.front().weight.stored, activations_.logits);
}

void Transformer::forward_block(std::size_t layer, Mode mode) {
  const BlockParameters& p = parameters_.blocks[layer];
  const BlockActivations& a = activations_.blocks[layer];
  const bool llama = config_.is_llama_like();

  forward_norm(p.ln_1, a.ln_1, mode);
  p.qkv.forward(rows(), passes_.precision, a.ln_1.out, a.projected);
  if (config_.has_head_norms()) head_norm_forward(head_norm(p, a));
  if (llama) rotate_forward(rotation(), a.qkv);
  attention_forward(attention(a));
  p.attention_out.forward(rows(), passes_.precision, a.attended, a.ln_2.in, {.residual = a.ln_1.in});

  forward_norm(p.ln_2, a.ln_2, mode);
  if (llama) {
    p.mlp_in.forward(rows(), passes_.precision, a.ln_2.out, a.inner);
    swiglu_forward(rows(), config_.hidden, a.inner, a.hidden);
  } else {
    float* const slope = mode == Mode::evaluating ? nullptr : a.inner;
    p.mlp_in.forward(rows(), passes_.precision, a.ln_2.out, a.hidden, {.gelu = true, .gelu_slope = slope});
  }
  const bool is_last_chance =
      passes_.purpose == Purpose::train || mode == Mode::recomputing || layer + 1 == config_.layers;
  if (a.rounded != nullptr && mode != Mode::evaluating && is_last_chance && learns_before(layer + 1, kNorm1))
    a.keep_rounded();
  if (mode == Mode::recomputing) return;
  float* const out = layer + 1 < config_.layers ? activations_.blocks[layer + 1].ln_1.in : activations_.ln_f.in;
  p.mlp_out.forward(rows(), passes_.precision, a.hidden, out, {.residual = a.ln_2.in});
}

void Transformer::forward_norm(const NormParameters& parameters, const NormActivations& activations, Mode mode) {
  Norm op = norm(parameters, activations);
  if (mode == Mode::evaluating) {
    op.running_mean = parameters.running_mean;
    op.running_variance = parameters.running_variance;
  }
  norm_forward(op);
  if (mode != Mode::training || running_.empty()) return;
  update_running_statistics(op, running_[next_running_].moved.data(), running_[next_running_ + 1].moved.data());
  next_running_ += 2;
}

}  // namespace ckpt
