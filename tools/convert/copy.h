// Copying a checkpoint or a run as it is, between folders and buckets.
#pragma once

#include "format/open.h"

namespace ckpt {

struct Copying {
  OpenOptions options;
  bool replace = false;  // another checkpoint that has the destination's name
  std::function<void(const Path& made, std::uint64_t bytes)> on_copied;
};

struct Copied {
  std::uint64_t copied = 0, were_there = 0;  // checkpoints
  std::vector<Error> damaged;                // steps of a run, which are left out
  std::optional<std::uint64_t> ahead;        // as in RunCopy::Plan
};

// Verifies all that the format lets it. A file goes into a destination that is a folder, or that ends with a slash.
[[nodiscard]] Result<Copied> copy_checkpoints(FileSystem& fs, const Path& from, Path to, const Copying& how);

}  // namespace ckpt
