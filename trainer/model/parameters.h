// Where a State holds a model's tensors, arranged by the part that they play in any architecture.
#pragma once

#include <span>
#include <vector>

#include "trainer/kernels/linear.h"
#include "trainer/kernels/norm.h"
#include "trainer/model/config.h"

namespace ckpt {

struct Parameter {
  const float* values = nullptr;  // null if the model has no such parameter, or has it in 16 bits
  float* gradient = nullptr;      // null also if it is frozen
  Weights stored;
};

struct NormParameters {
  Parameter weight, bias;
  float* running_mean = nullptr;
  float* running_variance = nullptr;

  [[nodiscard]] bool learns() const { return weight.gradient != nullptr || bias.gradient != nullptr; }
};

// One or more linear layers on the same input, whose outputs lie side by side in a row.
struct Linear {
  struct Part {
    Parameter weight, bias;
    std::size_t first, outputs;
  };
  std::size_t inputs = 0, outputs = 0;
  std::vector<Part> parts;

  [[nodiscard]] bool learns() const;
  // Only a layer of one part may have extras.
  void forward(std::size_t rows, Precision precision, const float* in, float* out, LinearExtras extras = {}) const;
  // One row in f32, as linear_forward_row sums it.
  void forward_row(const float* in, float* out, LinearExtras extras = {}) const;
};

struct BlockParameters {
  NormParameters ln_1;
  Linear qkv, attention_out;
  NormParameters ln_2;
  Linear mlp_in, mlp_out;            // Llama's mlp_in gives the gate, then what it gates
  Parameter query_scale, key_scale;  // of the heads' norms
};

struct Parameters {
  Parameter tokens, positions;
  std::vector<BlockParameters> blocks;
  NormParameters ln_f;
  Linear head;
};

// Whether a model without a backward pass takes this tensor as bf16 or f16 too.
[[nodiscard]] bool may_be_16_bits(const ModelTensor& tensor);

// Finds model_tensors(config) by name, and checks their dtypes and shapes. `gradients` is by storage, or empty if there
// is no backward pass.
[[nodiscard]] Result<Parameters> find_parameters(const ModelConfig& config, const State& state,
                                                 std::span<const std::span<float>> gradients = {});

// The model's norm of `rows` tokens. Only batch norm looks beyond a token.
[[nodiscard]] Result<NormShape> norm_shape(const ModelConfig& config, std::uint64_t rows);

}  // namespace ckpt
