// The forward and backward passes of every architecture. They only read the State, so it may be saved while they run.
#pragma once

#include <cstdint>
#include <span>
#include <vector>

#include "trainer/kernels/attention.h"
#include "trainer/kernels/elementwise.h"
#include "trainer/kernels/head_norm.h"
#include "trainer/model/activations.h"
#include "trainer/model/parameters.h"

namespace ckpt {

// Inputs and targets are [batch, seq] tokens below the vocabulary's size. Any others give a loss of NaN.
class Transformer {
 public:
  using Tokens = std::span<const std::int32_t>;

  // What create() allocates for a State of this plan, which starts with model_plan(config). It saturates.
  [[nodiscard]] static std::uint64_t working_bytes(const ModelConfig& config, const Plan& plan, const Passes& passes);

  // Finds the parameters by name. The State's memory must outlive the model.
  [[nodiscard]] static Result<Transformer> create(const ModelConfig& config, const State& state, const Passes& passes);

  // The mean cross-entropy, with batch norm's running statistics. It leaves the gradients as they were.
  [[nodiscard]] float loss(Tokens inputs, Tokens targets);
  // With the batch's own statistics. Not for Purpose::evaluate.
  [[nodiscard]] float loss_and_gradients(Tokens inputs, Tokens targets);
  // Each token's part in the last loss.
  [[nodiscard]] std::span<const float> row_losses() const { return {activations_.row_losses, rows()}; }

  // [batch * seq, logit_stride()], until the next pass. Empty if the inputs are not valid.
  [[nodiscard]] std::span<const float> logits(Tokens inputs);
  [[nodiscard]] std::uint64_t logit_stride() const { return activations_.logit_stride; }

  // Empty unless the storage is trainable. Gradients lie in the order of the plan, with a few zeros between them.
  [[nodiscard]] std::span<float> gradient(std::size_t storage) const { return gradients_.at(storage); }

  // Batch norm's running statistics, as every loss_and_gradients() so far has moved them, go into the State.
  void store_running_statistics() const;

 private:
  // The steps of a block, in order. The backward pass ends at the first step of the model that learns.
  enum Step : std::uint8_t { kNorm1, kQkv, kAttentionOut, kNorm2, kMlpIn, kMlpOut, kSteps };
  enum class Mode : std::uint8_t { evaluating, training, recomputing };
  struct RunningStatistic {
    float* stored;
    std::vector<float> moved;
  };

  Transformer(const ModelConfig& config, const Passes& passes, NormShape norm_shape)
      : config_(config), passes_(passes), norm_shape_(std::move(norm_shape)) {}

  [[nodiscard]] std::size_t rows() const { return passes_.batch * passes_.seq; }
  [[nodiscard]] bool is_batch(Tokens tokens) const;
  [[nodiscard]] std::size_t find_first_learner() const;
  // Whether anything before this step of this block learns; the last norm is the first step of the block after all.
  [[nodiscard]] bool learns_before(std::size_t layer, Step step) const {
    return first_learner_ <= layer * kSteps + step;
  }
  [[nodiscard]] Norm norm(const NormParameters& parameters, const NormActivations& activations) const;
  [[nodiscard]] Attention attention(const BlockActivations& activations) const;
  [[nodiscard]] HeadNorm head_norm(const BlockParameters& parameters, const BlockActivations& activations) const;
  [[nodiscard]] Rotation rotation() const;

  float run(Tokens inputs, Tokens targets, Mode mode);
  void forward(Tokens inputs, Mode mode);
  void forward_block(std::size_t layer, Mode mode);
  void forward_norm(const NormParameters& parameters, const NormActivations& activations, Mode mode);

  void backward(Tokens inputs);
  void backward_block(std::size_t layer);
  void backward_embeddings(Tokens inputs);
  void backward_norm(const NormParameters& parameters, const NormActivations& activations, bool passes_on, bool adds);
  void backward_linear(const Linear& layer, const float* in, const float* d_out, float* d_in,
                       const float* in_slope = nullptr) const;

  ModelConfig config_;
  Passes passes_;
  NormShape norm_shape_;
  Arena gradient_memory_, activation_memory_;
  std::vector<std::span<float>> gradients_;  // by storage
  Parameters parameters_;
  Activations activations_{};
  std::size_t first_learner_ = 0;          // 0 for an embedding, else 1 + its place among all steps
  std::vector<std::int32_t> last_inputs_;  // the rows of an untied token table's gradient that are not zero
  std::vector<RunningStatistic> running_;  // a mean and a variance for each batch norm, in the order of the pass
  std::size_t next_running_ = 0;
};

}  // namespace ckpt
