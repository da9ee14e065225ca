// What a run folder holds and how its run is doing. It reads no tensor, takes no lock and changes nothing.
#pragma once

#include <map>

#include "format/run/event.h"
#include "format/run/step_index.h"

namespace ckpt {

struct ListedStep {
  StepRecord record;
  Path path;
  std::uint64_t bytes = 0;
  std::optional<double> time;  // when its file was written, in seconds since 1970
  Reasons kept;
  bool in_use = false;                   // by a reader, which pruning waits for
  std::map<std::string, double> scores;  // all that the log has for it
  bool is_marked = false, bad_marker = false;

  [[nodiscard]] std::string_view health() const;
  [[nodiscard]] std::vector<std::string> why_kept() const;
};

// Of its last writer. One that is gone without a word was killed, or is of a release that left none. A store cannot
// tell that from one that is running.
enum class RunState { running, finished, stopped, failed, gone, unknown };
[[nodiscard]] std::string_view state_name(RunState state);

struct Inventory {
  Path folder;
  Retention policy;
  std::vector<ListedStep> steps;        // oldest first
  std::optional<std::uint64_t> resume;  // the newest step that is marked healthy or unmarked, and opens
  std::optional<std::uint64_t> best;
  RunState state = RunState::gone;
  std::optional<Event> last_failure;
  std::uint64_t freeable_bytes = 0;

  [[nodiscard]] const ListedStep* find(std::optional<std::uint64_t> step) const;
};

// Whether a run's writer has been here, even if it has saved nothing.
[[nodiscard]] Result<bool> has_a_run(FileSystem& fs, const Path& folder);

enum class Scores { of_every_step, for_the_policy };
[[nodiscard]] Result<Inventory> take_inventory(FileSystem& fs, const Path& folder, Scores scores);
[[nodiscard]] std::string inventory_json(const Inventory& inventory);

[[nodiscard]] Result<RunState> state_of_run(FileSystem& fs, const Path& folder);

}  // namespace ckpt
