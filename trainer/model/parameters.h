// GPT-2's parameters: what they are, and where a State holds them.
#pragma once

#include <span>
#include <string>
#include <vector>

#include "format/file/state.h"
#include "trainer/model/config.h"

namespace ckpt {

// A constant if the deviation is 0, and otherwise normal around 0.
struct StartingValues {
  float constant = 0;
  float deviation = 0;

  [[nodiscard]] std::string text() const;
};

struct ParameterSpec {
  std::string name;
  Shape shape;
  StartingValues start;
};

// In model order.
[[nodiscard]] std::vector<ParameterSpec> parameter_specs(const ModelConfig& config);

struct Parameter {
  const float* values = nullptr;
  float* gradient = nullptr;  // null if it is frozen
};

struct Affine {
  Parameter weight, bias;
};

struct BlockParameters {
  Affine ln_1, qkv, attention_out, ln_2, mlp_in, mlp_out;
};

struct Parameters {
  Parameter tokens, positions;
  std::vector<BlockParameters> blocks;
  Affine ln_f;
};

// The State's storage for each of parameter_specs(config), once its name, dtype and shape have been checked.
[[nodiscard]] Result<std::vector<std::size_t>> find_parameters(const ModelConfig& config, const State& state);

// `gradients` is indexed by storage, and may be empty.
[[nodiscard]] Parameters view_parameters(const ModelConfig& config, const State& state,
                                         std::span<const std::size_t> storages,
                                         std::span<const std::span<float>> gradients);

}  // namespace ckpt
