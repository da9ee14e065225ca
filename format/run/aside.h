// Taking a run back to an earlier step without destroying anything. Each function may be cut short at any point and
// called again. The caller holds the folder's lock.
#pragma once

#include <optional>
#include <span>

#include "format/run/listing.h"

namespace ckpt {

// Moves the steps into `target`, replacing any of the same name. The last change to `folder` is left unsynced.
[[nodiscard]] Status move_steps(FileSystem& fs, const Path& folder, std::span<const StepNames> steps,
                                const Path& target);

// Copies the bytes of the log from `start` on into `target`, durably.
[[nodiscard]] Status copy_log_tail(FileSystem& fs, File& log, std::uint64_t start, const Path& target);

// Carries out the listing's intent and removes it.
[[nodiscard]] Status finish_rollback(FileSystem& fs, const Path& folder, const Listing& listing);

// Removes what an interrupted copy_log_tail left in `target`, if that exists.
[[nodiscard]] Status remove_temporaries(FileSystem& fs, const Path& target);

}  // namespace ckpt
