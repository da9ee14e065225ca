// GPT-2's forward and backward passes. They only read the State, so it may be saved while they run.
#pragma once

#include <cstdint>
#include <span>
#include <vector>

#include "trainer/kernels/attention.h"
#include "trainer/kernels/layer_norm.h"
#include "trainer/kernels/linear.h"
#include "trainer/model/activations.h"
#include "trainer/model/decoder.h"
#include "trainer/model/parameters.h"

namespace ckpt {

// Inputs and targets are [batch, seq] tokens below the vocabulary's size. Any others give a loss of NaN.
class Gpt2 {
 public:
  using Tokens = std::span<const std::int32_t>;

  // What create() allocates if nothing is frozen: gradients, activations and the decoder's cache. It saturates.
  [[nodiscard]] static std::uint64_t working_bytes(const ModelConfig& config, std::uint64_t batch, std::uint64_t seq);

  // Finds the parameters by name. The State's memory must outlive the model.
  [[nodiscard]] static Result<Gpt2> create(const ModelConfig& config, const State& state, std::uint64_t batch,
                                           std::uint64_t seq);

  // The mean cross-entropy. It leaves the gradients as they were.
  [[nodiscard]] float loss(Tokens inputs, Tokens targets);
  [[nodiscard]] float loss_and_gradients(Tokens inputs, Tokens targets);

  // [batch * seq, logit_stride()], until the next pass. Empty if the inputs are not valid.
  [[nodiscard]] std::span<const float> logits(Tokens inputs);
  [[nodiscard]] std::uint64_t logit_stride() const { return activations_.logit_stride; }

  // Empty unless the storage is a trainable parameter of the model.
  [[nodiscard]] std::span<const float> gradient(std::size_t storage_index) const;
  // Over all gradients. Not finite if any of their entries is not.
  [[nodiscard]] float gradient_norm() const;

  // See Gpt2Decoder.
  [[nodiscard]] std::span<const float> next_probabilities(std::int32_t token, std::uint64_t position) {
    return decoder_.next_probabilities(token, position);
  }

 private:
  Gpt2(const ModelConfig& config, std::uint64_t batch, std::uint64_t seq, Gpt2Decoder decoder)
      : config_(config), batch_(batch), seq_(seq), decoder_(std::move(decoder)) {}

  [[nodiscard]] bool is_batch(Tokens tokens) const;
  [[nodiscard]] LinearShape linear(std::size_t inputs_in_channels, std::size_t outputs_in_channels) const;
  [[nodiscard]] LinearShape head() const;
  [[nodiscard]] LayerNorm norm(const Affine& parameters, const NormActivations& activations) const;
  [[nodiscard]] Attention attention(const BlockActivations& activations) const;

  float run(Tokens inputs, Tokens targets, bool with_gradients);
  void forward(Tokens inputs, bool keeps_slopes);
  void forward_block(std::size_t layer, bool keeps_slopes);
  void backward(Tokens inputs);
  void backward_block(std::size_t layer);
  void backward_norm(const Affine& parameters, const NormActivations& activations, bool adds_to_stream);

  ModelConfig config_;
  std::uint64_t batch_, seq_;
  Gpt2Decoder decoder_;
  Arena gradient_memory_, activation_memory_;
  std::vector<std::span<float>> gradients_;  // by storage
  Parameters parameters_;
  Activations activations_{};
  std::size_t frozen_layers_ = 0;  // the backward pass stops above these, since nothing in or below them learns
};

}  // namespace ckpt
