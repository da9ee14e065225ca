// The names in a run folder and its small JSON files (specs/run.md). Nothing here changes the folder.
#pragma once

#include <cstdint>
#include <optional>
#include <string>
#include <vector>

#include "format/file/digest.h"
#include "format/io/file_system.h"
#include "format/run/retention.h"

namespace ckpt {

inline constexpr const char* kFlagsName = "run.json";
inline constexpr const char* kLogName = "log.jsonl";
inline constexpr const char* kEventsName = "events.jsonl";
inline constexpr const char* kRollbacksName = "rollbacks.jsonl";
inline constexpr const char* kRunHeadName = "ckpt-head.json";
inline constexpr const char* kAsideName = "aside";
inline constexpr const char* kIntentName = "ROLLBACK";
inline constexpr const char* kLockName = ".lock";
inline constexpr const char* kProbeName = ".probe.tmp";

[[nodiscard]] std::string step_file_name(std::uint64_t step);
[[nodiscard]] std::string marker_name(std::uint64_t step);

// Whether a run's writer makes a file of this name.
[[nodiscard]] bool is_run_file(std::string_view name);

struct Marker {
  std::uint64_t step = 0;
  std::string file;
  std::uint64_t file_bytes = 0;
  Digest root{};
  bool healthy = false;
  Retention retention;         // the writer's, for readers to go by
  std::optional<double> time;  // of the commit, which only a head records
  bool operator==(const Marker&) const = default;
};

// Steps compare as numbers, so one may be spelled several ways. The spelling that a writer uses comes first.
struct StepNames {
  std::uint64_t step = 0;
  std::vector<std::string> markers;
  std::vector<std::string> files;
  std::optional<Marker> listed;  // if a head is its marker
  bool operator==(const StepNames&) const = default;
};

// With the name as its marker or its file, if it is either.
[[nodiscard]] StepNames step_named(const std::string& name);

// A rollback that has begun: the steps after `step` count as gone, and belong in aside/`folder`.
struct Intent {
  std::uint64_t step = 0;
  std::string folder;
  std::string id;  // for its line in rollbacks.jsonl
  bool operator==(const Intent&) const = default;
};

struct Listing {
  std::vector<StepNames> steps;  // oldest first
  std::vector<std::string> temporaries;
  std::optional<Intent> intent;
  bool has_flags = false;
  bool has_head = false;  // and all else is as that lists it

  [[nodiscard]] bool holds_a_run() const { return has_flags || !steps.empty(); }
  [[nodiscard]] bool rolled_back(std::uint64_t step) const { return intent && step > intent->step; }
  [[nodiscard]] const StepNames* find(std::uint64_t step) const;
};

[[nodiscard]] Result<Listing> list_run(FileSystem& fs, const Path& folder);

// Whether a run's writer has had the folder open, even if it has saved nothing.
[[nodiscard]] bool has_been_opened(FileSystem& fs, const Path& folder);

// The path itself, unless it is a step's usual name in a run whose head lists that step under another.
[[nodiscard]] Path resolve_step(FileSystem& fs, const Path& path);

// The step must have a marker.
[[nodiscard]] Result<Marker> read_marker(FileSystem& fs, const Path& folder, const StepNames& names);

[[nodiscard]] StepNames names_of(const Marker& listed);

[[nodiscard]] std::string encode_marker(const Marker& marker);
[[nodiscard]] std::string encode_intent(const Intent& intent);
[[nodiscard]] Result<Marker> decode_marker(std::string_view text, std::uint64_t step);
[[nodiscard]] Result<Intent> decode_intent(std::string_view text);

// A line of rollbacks.jsonl. By these, a copy of the run learns that its later steps no longer count.
struct Rollback {
  std::uint64_t step;
  std::string id;
  bool operator==(const Rollback&) const = default;
};
[[nodiscard]] Result<std::vector<Rollback>> read_rollbacks(FileSystem& fs, const Path& folder);
[[nodiscard]] std::string encode_rollbacks(const std::vector<Rollback>& rollbacks);

[[nodiscard]] bool is_rollback_name(std::string_view name);
// The name for the next rollback's folder, given the names in aside/.
[[nodiscard]] std::string next_rollback_name(const std::vector<std::string>& taken);

}  // namespace ckpt
