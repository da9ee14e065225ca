// A run that is ready for its next update.
#pragma once

#include <functional>
#include <memory>
#include <optional>

#include "trainer/model/decoder.h"
#include "trainer/model/transformer.h"
#include "trainer/train/checkpoint.h"
#include "trainer/train/inputs.h"
#include "trainer/train/measures.h"
#include "trainer/train/settings.h"
#include "verify/manager.h"

namespace ckpt {

// All ranks hold the same, but for the moments, of which each has its own pieces.
struct Training {
  TrainFlags flags;
  Work work;
  ModelConfig config;
  State state;
  Transformer model;
  std::optional<Decoder> decoder;  // if there are samples
  Loader train;
  std::optional<Loader> val;
  Vocabulary vocabulary;
  Progress progress;
  bool resumed;                   // so its step is committed, and logged in full
  bool lacks_validation = false;  // that is still to be made up for
  Sharding sharding;
  std::unique_ptr<RunManager> run;  // last, since its save may still read the state

  [[nodiscard]] Ranks& ranks() const { return run->ranks(); }
  [[nodiscard]] RunFolder& folder() const { return run->folder(); }

  // Collective. What this rank has of the state as it is now, in place.
  [[nodiscard]] Result<Shard> shard();
};

// Collective. Checks the flags, the data and the memory, loads or initialises the model, and only then writes to the
// folder. Only the leader hears of events.
[[nodiscard]] Result<Training> prepare_training(Ranks& ranks, FileSystem& fs, const TrainRequest& request,
                                                const std::function<void(const Event&)>& on_event);

}  // namespace ckpt
