// A run that is ready for its next update.
#pragma once

#include <functional>
#include <memory>
#include <optional>

#include "format/run/run_folder.h"
#include "trainer/checkpoint.h"
#include "trainer/data/loader.h"
#include "trainer/data/vocabulary.h"
#include "trainer/model/gpt2.h"
#include "trainer/settings.h"

namespace ckpt {

struct Training {
  TrainFlags flags;
  Work work;
  ModelConfig config;
  State state;
  Gpt2 model;
  Loader train;
  std::optional<Loader> val;
  Vocabulary vocabulary;
  Progress progress;
  bool resumed;  // so its step is committed, and logged in full
  std::unique_ptr<RunFolder> run;

  // The state as it is now, in place.
  [[nodiscard]] Result<std::unique_ptr<Source>> source() const;
};

// Checks the flags, the data and the memory, loads or initialises the model, and only then writes to the folder.
[[nodiscard]] Result<Training> prepare_training(FileSystem& fs, const TrainRequest& request,
                                                const std::function<void(const Event&)>& on_event);

}  // namespace ckpt
