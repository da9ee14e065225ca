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

// Fails if the step's marker says that it is unhealthy, which it may know from another check than the caller's.
[[nodiscard]] Status check_marked_healthy(const OpenStep& step);

// Verifies every piece of a step's file, and its health.
using Verifier = std::function<Status(const Reader&)>;
// By examine(). The check and the work must outlive the result.
[[nodiscard]] Verifier whole_verifier(const HealthCheck& check, const Work& work);

// Opens a step that is verified in full, healthy, and marked so.
[[nodiscard]] Result<OpenStep> open_usable_step(FileSystem& fs, const Path& folder, const StepNames& names,
                                                const Verifier& verify);

struct Skipped {
  std::uint64_t step;
  Error why;

  [[nodiscard]] std::string text() const { return say("Skipped step {}: ", step) + describe(why); }
};

struct Survey {
  Listing listing;
  std::optional<OpenStep> chosen;  // none only in a folder without steps
  std::vector<Skipped> skipped;    // the newer steps, newest first
};

enum class Trust { marked_steps, unmarked_too };

// The newest usable step. Fails with the cause if a newer one merely cannot be read, and with NoUsableStep if there
// are steps and none is usable.
[[nodiscard]] Result<Survey> survey_run(FileSystem& fs, const Path& folder, Trust trust, const Verifier& verify);

// For readers, beside a writer that may be pruning: the newest usable marked step, which the result always has.
[[nodiscard]] Result<Survey> find_latest(FileSystem& fs, const Path& folder, const HealthCheck& check,
                                         const Work& work);

}  // namespace ckpt
