#include "trainer/model/parameters.h"

#include <cmath>
#include <unordered_map>

namespace ckpt {

std::string StartingValues::text() const {
  if (deviation != 0) return fmt::format("normal(0, {})", deviation);
  return constant == 0 ? "zeros" : "ones";
}

std::vector<ParameterSpec> parameter_specs(const ModelConfig& config) {
  const std::uint64_t c = config.channels;
  const StartingValues ones{.constant = 1};
  const StartingValues normal{.deviation = 0.02F};
  // Two projections a layer add to the residual stream, whose variance should not grow with the depth.
  const StartingValues residual{.deviation = 0.02F * (1 / std::sqrt(2 * static_cast<float>(config.layers)))};

  std::vector<ParameterSpec> specs{{"wte.weight", {config.vocab, c}, normal},
                                   {"wpe.weight", {config.context, c}, normal}};
  const auto affine = [&](const std::string& name, const Shape& shape, StartingValues start) {
    specs.push_back({name + ".weight", shape, start});
    specs.push_back({name + ".bias", {shape.front()}, {}});
  };
  for (std::uint64_t layer = 0; layer < config.layers; ++layer) {
    const std::string block = fmt::format("h.{}.", layer);
    affine(block + "ln_1", {c}, ones);
    affine(block + "attn.c_attn", {3 * c, c}, normal);
    affine(block + "attn.c_proj", {c, c}, residual);
    affine(block + "ln_2", {c}, ones);
    affine(block + "mlp.c_fc", {4 * c, c}, normal);
    affine(block + "mlp.c_proj", {c, 4 * c}, residual);
  }
  affine("ln_f", {c}, ones);
  return specs;
}

Result<std::vector<std::size_t>> find_parameters(const ModelConfig& config, const State& state) {
  const Plan& plan = state.plan();
  std::unordered_map<std::string_view, std::size_t> by_name;
  for (std::size_t index = 0; index < plan.size(); ++index) {
    by_name.emplace(plan[index].name, index);
    for (const std::string& alias : plan[index].aliases) by_name.emplace(alias, index);
  }
  std::vector<std::size_t> storages;
  std::vector<bool> used(plan.size());
  for (const ParameterSpec& spec : parameter_specs(config)) {
    const auto found = by_name.find(spec.name);
    if (found == by_name.end()) {
      return about(spec.name, fail(Code::PlanMismatch, "the model needs {}, which the state lacks.", spec.name));
    }
    const Storage& storage = plan[found->second];
    if (storage.dtype != DType::f32 || storage.shape != spec.shape) {
      return about(spec.name, fail(Code::PlanMismatch, "{} is {} {}, but the model needs f32 {}.", spec.name,
                                   dtype_name(storage.dtype), shape_text(storage.shape), shape_text(spec.shape)));
    }
    if (used[found->second]) {
      return about(spec.name, fail(Code::PlanMismatch, "{} is tied to {}, but GPT-2 ties only its head.", spec.name,
                                   storage.name));
    }
    used[found->second] = true;
    storages.push_back(found->second);
  }
  return storages;
}

Parameters view_parameters(const ModelConfig& config, const State& state, std::span<const std::size_t> storages,
                           std::span<const std::span<float>> gradients) {
  // In the order of parameter_specs.
  auto storage = storages.begin();
  const auto next = [&] {
    const std::size_t index = *storage++;
    return Parameter{state.floats(index).data(), gradients.empty() ? nullptr : gradients[index].data()};
  };
  const auto affine = [&] { return Affine{next(), next()}; };
  Parameters parameters{next(), next()};
  for (std::uint64_t layer = 0; layer < config.layers; ++layer) {
    parameters.blocks.push_back({affine(), affine(), affine(), affine(), affine(), affine()});
  }
  parameters.ln_f = affine();
  return parameters;
}

}  // namespace ckpt
