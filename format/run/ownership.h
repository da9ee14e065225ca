// What in a folder is a run's own, and so may be cut or replaced by its writer and by nobody else (specs/run.md).
#pragma once

#include "format/run/listing.h"

namespace ckpt {

// Fails with AlreadyExists if the folder has a log.jsonl or an events.jsonl that no run has written.
// A run in a bucket keeps those in its head, and so cuts nobody's.
[[nodiscard]] Status check_logs_are_ours(FileSystem& fs, const Path& folder);
// The same for run.json.
[[nodiscard]] Status check_flags_are_ours(FileSystem& fs, const Path& folder);

// Before a file or a folder is written outside a run's writer. Refuses to replace a file of a live run, a pipe or a
// device, and clears the temporaries that killed writers of this path have left.
[[nodiscard]] Status prepare_destination(FileSystem& fs, const Path& path);

}  // namespace ckpt
