// Using a model without training it: loading its weights alone, and measuring how well it predicts.
#pragma once

#include "format/open.h"
#include "trainer/data/dataset.h"
#include "trainer/data/questions.h"
#include "trainer/model/import.h"

namespace ckpt {

// A model in any format, of which no weight has been read yet.
class StoredModel {
 public:
  // It also gives the kernels their instruction set and options.work's threads.
  [[nodiscard]] static Result<StoredModel> open(FileSystem& fs, const Path& path, const OpenOptions& options);

  [[nodiscard]] const Source& source() const { return *source_; }
  [[nodiscard]] const ModelConfig& config() const { return import_.config; }
  // Nothing in it is trainable, and matrices that are stored in 16 bits stay so.
  [[nodiscard]] const Plan& plan() const { return import_.plan; }

  // Refuses a damaged or unhealthy checkpoint, and weights that leave no `working_bytes`, which `flags` decide.
  [[nodiscard]] Result<State> load(std::uint64_t working_bytes, std::string_view flags) const;

 private:
  StoredModel() = default;

  std::unique_ptr<Source> source_;
  Import import_;
  OpenOptions options_;
  bool examined_ = false;
};

using OnProgress = std::function<void(std::uint64_t done, std::uint64_t total)>;

struct Validation {
  std::uint64_t batch, seq;
  std::optional<std::uint64_t> batches;  // by default each once
};

struct ValidationLoss {
  float loss;
  std::uint64_t tokens;
};

// To the bit what the trainer logs: the mean over the first batches, wrapping around if there are too few.
[[nodiscard]] Result<ValidationLoss> validation_loss(FileSystem& fs, const StoredModel& stored, const Dataset& data,
                                                     const Validation& validation, const OnProgress& on_progress);

// Whether the model can read every question whole.
[[nodiscard]] Status check_questions(const std::vector<Question>& questions, const ModelConfig& config);

// For each question that passed that check, the first ending of the lowest mean loss.
[[nodiscard]] Result<std::vector<std::size_t>> choose_endings(const StoredModel& stored,
                                                              const std::vector<Question>& questions,
                                                              const OnProgress& on_progress);

}  // namespace ckpt
