// Deciding what a run is: from the flags given, its run.json, and the checkpoint that it starts from. Nothing here
// writes, and nothing reads a tensor.
#pragma once

#include <memory>
#include <optional>

#include "format/open.h"
#include "format/run/run_folder.h"
#include "trainer/model/import.h"
#include "trainer/train/checkpoint.h"

namespace ckpt {

struct TrainRequest {
  Path out, mirror;
  FlagValues given;
  bool allow_change = false;
  std::function<Status()> poll;  // may cancel the long reads before the first update
};

enum class Start { seed, init, continuation, resume };

struct Settings {
  Start start = Start::seed;
  TrainFlags flags;  // with every size filled in, except a new model's vocabulary
  std::unique_ptr<Source> opened;
  const Source* source = nullptr;  // `opened`, or the step that is resumed; null from a seed
  std::optional<Import> import;
  bool has_run_json = false;
  bool data_may_change = false;
  bool names_other_frozen = false;   // whether --freeze is not as in run.json
  std::vector<Event> events;         // to record once the run is open
  bool same_order = true;            // whether the checkpoint's data position still means the same batches
  bool began_before = false;         // whether run.json is of an attempt with the same --init or --continue-from
  bool validates_as_before = false;  // whether the flags that bear on a validation loss are as in run.json

  [[nodiscard]] bool goes_on() const { return start == Start::continuation || start == Start::resume; }
  [[nodiscard]] std::uint64_t first_step() const {
    return goes_on() ? source->catalog().manifest().step.value_or(0) : 0;
  }
  void tell(const char* kind, std::string message) { events.push_back({kind, first_step(), std::move(message)}); }
};

// `step` is the run's newest usable step, if it has one, and must outlive the result.
[[nodiscard]] Result<Settings> settle(FileSystem& fs, const TrainRequest& request, const FlagValues& run_json,
                                      const Source* step, const OpenOptions& options);

// Removes from a whole set of older flags what the given ones make void without naming it: another way to start, or a
// horizon that followed from other steps.
void drop_superseded(const FlagValues& given, FlagValues& older);

// The model of a run from a seed. It has yet to pass check_config.
[[nodiscard]] ModelConfig config_of(const TrainFlags& flags);

}  // namespace ckpt
