#include "trainer/model/parameters.h"

#include <algorithm>
#include <unordered_map>

namespace ckpt {
namespace {

Result<std::vector<std::size_t>> find_storages(const ModelConfig& config, const Plan& plan, bool forward_only) {
  std::unordered_map<std::string_view, std::size_t> by_name;
  for (std::size_t index = 0; index < plan.size(); ++index) {
    by_name.emplace(plan[index].name, index);
    for (const std::string& alias : plan[index].aliases) by_name.emplace(alias, index);
  }
  std::vector<std::size_t> storages;
  std::vector<bool> used(plan.size());
  for (const ModelTensor& tensor : model_tensors(config)) {
    const std::string& name = tensor.name;
    const auto found = by_name.find(name);
    if (found == by_name.end()) {
      return about(name, fail(Code::PlanMismatch, "the model needs {}, which the state lacks.", name));
    }
    const Storage& storage = plan[found->second];
    const bool narrow = forward_only && may_be_16_bits(tensor) && Weights::is_16_bits(storage.dtype);
    if ((storage.dtype != DType::f32 && !narrow) || storage.shape != tensor.shape) {
      return about(name, fail(Code::PlanMismatch, "{} is {} {}, but the model needs f32 {}.", name,
                              dtype_name(storage.dtype), shape_text(storage.shape), shape_text(tensor.shape)));
    }
    if (used[found->second]) {
      return about(name, fail(Code::PlanMismatch, "{} is tied to {}, but not in this model.", name, storage.name));
    }
    used[found->second] = true;
    storages.push_back(found->second);
  }
  return storages;
}

// Hands out the tensors in the order of model_tensors().
class Dealer {
 public:
  Dealer(const ModelConfig& config, const State& state, std::span<const std::size_t> storages,
         std::span<const std::span<float>> gradients)
      : config_(config), state_(state), storages_(storages), gradients_(gradients) {}

  Parameter next() {
    const std::size_t index = storages_[dealt_++];
    return {state_.floats(index).data(),
            gradients_.empty() ? nullptr : gradients_[index].data(),
            {state_.bytes(index).data(), state_.plan()[index].dtype}};
  }

  float* buffer() { return state_.floats(storages_[dealt_++]).data(); }

  NormParameters norm() {
    NormParameters norm{next(), config_.norm != NormKind::rms ? next() : Parameter()};
    if (config_.norm == NormKind::batch) {
      norm.running_mean = buffer();
      norm.running_variance = buffer();
    }
    return norm;
  }

  Linear linear(bool biased, int parts = 1) {
    Linear layer;
    for (int part = 0; part < parts; ++part) {
      const Shape& shape = state_.plan()[storages_[dealt_]].shape;
      layer.parts.push_back({next(), biased ? next() : Parameter(), layer.outputs, shape.front()});
      layer.inputs = shape.back();
      layer.outputs += shape.front();
    }
    return layer;
  }

  BlockParameters block() {
    if (config_.arch == Arch::gpt2) return {norm(), linear(true), linear(true), norm(), linear(true), linear(true)};
    BlockParameters block{.qkv = linear(config_.has_qkv_bias(), 3), .attention_out = linear(false)};
    if (config_.has_head_norms()) {
      block.query_scale = next();
      block.key_scale = next();
    }
    block.mlp_in = linear(false, 2);
    block.mlp_out = linear(false);
    block.ln_1 = norm();
    block.ln_2 = norm();
    return block;
  }

 private:
  const ModelConfig& config_;
  const State& state_;
  std::span<const std::size_t> storages_;
  std::span<const std::span<float>> gradients_;
  std::size_t dealt_ = 0;
};

}  // namespace

void Linear::forward(std::size_t rows, Precision precision, const float* in, float* out, LinearExtras extras) const {
  for (const Part& part : parts) {
    extras.bias = part.bias.values;
    linear_forward({rows, inputs, part.outputs, outputs, precision}, in, part.weight.stored, out + part.first, extras);
  }
}

void Linear::forward_row(const float* in, float* out, LinearExtras extras) const {
  for (const Part& part : parts) {
    extras.bias = part.bias.values;
    linear_forward_row(inputs, part.outputs, in, part.weight.stored, out + part.first, extras);
  }
}

bool Linear::learns() const {
  return std::ranges::any_of(
      parts, [](const Part& part) { return part.weight.gradient != nullptr || part.bias.gradient != nullptr; });
}

bool may_be_16_bits(const ModelTensor& tensor) { return tensor.shape.size() == 2 && tensor.name != "wpe.weight"; }

Result<Parameters> find_parameters(const ModelConfig& config, const State& state,
                                   std::span<const std::span<float>> gradients) {
  CKPT_TRY(check_config(config));
  const std::vector<std::size_t> storages = CKPT_TRY(find_storages(config, state.plan(), gradients.empty()));
  Dealer dealer(config, state, storages, gradients);
  Parameters all{dealer.next(), config.arch == Arch::gpt2 ? dealer.next() : Parameter()};
  for (std::uint64_t layer = 0; layer < config.layers; ++layer) all.blocks.push_back(dealer.block());
  all.ln_f = dealer.norm();
  all.head = {config.channels, config.vocab, {{config.tied ? all.tokens : dealer.next(), {}, 0, config.vocab}}};
  return all;
}

Result<NormShape> norm_shape(const ModelConfig& config, std::uint64_t rows) {
  return NormShape::infer({.kind = config.norm,
                           .shape = {rows, config.channels},
                           .axes = {config.norm == NormKind::batch ? 0U : 1U},
                           .groups = config.norm_groups});
}

}  // namespace ckpt
