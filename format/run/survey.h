// Which step of a run folder can be trusted. Nothing here changes the folder, and nothing here needs its lock.
#pragma once

#include <memory>
#include <optional>
#include <vector>

#include "format/file/examine.h"
#include "format/file/reader.h"
#include "format/run/listing.h"

namespace ckpt {

struct OpenStep {
  std::uint64_t step = 0;
  std::unique_ptr<Reader> reader;
  std::optional<Marker> marker;
};

// Opens a step's file, and checks that it is the step that its name says and the file that its marker, if any, names.
// Its pieces are not yet verified.
[[nodiscard]] Result<OpenStep> open_step(FileSystem& fs, const Path& folder, const StepNames& names);

// Whether the step's file is, or was, the one that its marker was written for. Any other may be somebody else's.
[[nodiscard]] bool is_own_step(const Result<OpenStep>& step);

// H3: the first of a step's buffer warnings that a healthy one among the earlier steps does not share.
[[nodiscard]] std::optional<Error> spoiled_since_earlier(FileSystem& fs, const Path& folder,
                                                         std::span<const StepNames> earlier,
                                                         std::span<const Error> warnings, const HealthCheck& check);

// What no examination of the file alone can tell: H3, and that the marker says healthy. `warnings` are the file's.
[[nodiscard]] Status check_healthy_in_run(FileSystem& fs, const Path& folder, const OpenStep& step,
                                          const std::vector<Error>& warnings, const HealthCheck& check);

struct Verifier {
  HealthCheck check;
  std::function<Result<Examination>(const Reader&)> examine;  // every piece of a step's file, with that check
};
// By examine().
[[nodiscard]] Verifier whole_verifier(const HealthCheck& check, const Work& work);

// Opens a step that is verified in full and healthy.
[[nodiscard]] Result<OpenStep> open_usable_step(FileSystem& fs, const Path& folder, const StepNames& names,
                                                const Verifier& verify);

struct Skipped {
  std::uint64_t step;
  Error why;

  [[nodiscard]] std::string text(std::string_view fate = "") const {
    return say("Skipped step {}{}: ", step, fate) + describe(why);
  }
};

struct Survey {
  Listing listing;
  std::optional<OpenStep> chosen;  // none in a folder without steps, and on the way back to the start
  std::vector<Skipped> skipped;    // the newer steps, newest first
  bool goes_back = false;          // the step was asked for, and the later ones are to be rolled back
};

// A step other than the newest.
struct Wanted {
  std::optional<std::uint64_t> step;  // or else the best, by the policy of the run's newest marker
};

[[nodiscard]] Failure no_step_yet(const Path& folder);

// The newest usable step. Fails with the cause if a newer one merely cannot be read, and with NoUsableStep if there
// are steps and none is usable.
[[nodiscard]] Result<Survey> survey_run(FileSystem& fs, const Path& folder, const Verifier& verify);

// That step, which must be usable; or the usable one with the best score, and the better ones as skipped.
[[nodiscard]] Result<Survey> survey_wanted(FileSystem& fs, const Path& folder, const Wanted& wanted,
                                           const Verifier& verify);

// NoUsableStep, with the steps that there are.
[[nodiscard]] Failure no_such_step(const Path& folder, std::uint64_t step, const std::vector<std::uint64_t>& steps);

// Keeps a committed step from being pruned for as long as the result lives. NotFound if it is too late for that.
// A store has no such means, and gives null.
[[nodiscard]] Result<std::unique_ptr<Lock>> hold_step(FileSystem& fs, const Path& folder, const StepNames& names);

// For readers, beside a writer that may be pruning: the step that a resume would take, which the result always has.
[[nodiscard]] Result<Survey> find_latest(FileSystem& fs, const Path& folder, const Verifier& verify);

}  // namespace ckpt
