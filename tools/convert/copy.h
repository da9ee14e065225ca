// Copying a checkpoint or a run as it is, between folders and buckets.
#pragma once

#include "format/open.h"

namespace ckpt {

struct Copying {
  OpenOptions options;
  bool replace = false;  // another checkpoint that has the destination's name, and a damaged copy
  std::function<void(const Path& made, std::uint64_t bytes)> on_copied;
};

struct Copied {
  std::uint64_t copied = 0, were_there = 0;  // checkpoints
  std::vector<Error> damaged;                // steps of a run, which are left out
  std::optional<std::uint64_t> ahead;        // by step_ahead(); then nothing is copied
  bool has_set_aside = false;                // steps of the destination that the source has gone back behind
};

// Verifies all that the format lets it. A checkpoint goes into a destination that ends with a slash, and a file into
// any folder.
[[nodiscard]] Result<Copied> copy_checkpoints(FileSystem& fs, const Path& from, Path to, const Copying& how);

}  // namespace ckpt
