// Taking a run back to an earlier step without destroying anything. Each function may be cut short at any point and
// called again. The caller holds the folder's lock.
#pragma once

#include <span>

#include "format/run/listing.h"

namespace ckpt {

// Makes durable the names that a killed or failed writer left, so that nothing is built on one that may yet vanish.
// A moved file's new folder is synced before its old one. All that follows needs this first.
[[nodiscard]] Status sync_leftovers(FileSystem& fs, const Path& folder);

// Takes the lines after `step` out of the log, once they are durable at the end of aside/log.jsonl. Without a step, it
// takes all. The log is made if need be, and `folder` is left unsynced.
[[nodiscard]] Status cut_log(FileSystem& fs, const Path& folder, std::optional<std::uint64_t> step);

// As StepStore::splice_text.
[[nodiscard]] Status splice_log(FileSystem& fs, const Path& path, std::uint64_t kept, File& model, std::uint64_t end);

// Moves the steps into aside/. They replace only a step that the run itself has saved, so that a job which diverges
// again at every restart does not fill the disk. The last change to `folder` is left unsynced.
[[nodiscard]] Status move_aside(FileSystem& fs, const Path& folder, std::span<const StepNames> steps);

// Carries out the listing's intent, puts it on record, and removes it.
[[nodiscard]] Status finish_rollback(FileSystem& fs, const Path& folder, const Listing& listing);

// Removes what an interrupted writer left in `target`, if that exists.
[[nodiscard]] Status remove_temporaries(FileSystem& fs, const Path& target);

}  // namespace ckpt
