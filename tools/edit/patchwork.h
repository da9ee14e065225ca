// One .ckpt from several copies of it, each of which may be damaged or cut short anywhere.
#pragma once

#include <set>
#include <vector>

#include "format/file/source.h"
#include "format/io/file_system.h"

namespace ckpt::edit {

struct Patchwork {
  std::unique_ptr<Source> source;  // reading a piece that is intact nowhere fails with DigestMismatch
  std::set<std::size_t> borrowed;  // the fields with a piece from another file than the first
};

// Every piece that it gives is under a root that one of the files stores. Fails with PlanMismatch if another file is a
// different checkpoint, and with the first file's problem if no manifest or no root can be had.
[[nodiscard]] Result<Patchwork> patch_together(FileSystem& fs, const std::vector<Path>& paths, const Work& work);

}  // namespace ckpt::edit
