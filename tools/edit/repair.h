// Putting a damaged checkpoint right from other copies of it, or by giving up damaged optimizer state.
#pragma once

#include <string>
#include <vector>

#include "format/open.h"

namespace ckpt::edit {

struct Repair {
  std::vector<std::unique_ptr<Source>> supports;  // what `result` reads from
  std::unique_ptr<Source> result;
  std::vector<std::string> restored;  // the fields that have pieces from a copy
  std::vector<std::string> reset;     // the weights whose optimizer state starts anew; also in the metadata
};

// With nothing reset, a .ckpt written from the result has the original's very bytes. Fails, naming them, if any weights
// or other state are intact nowhere, or moments that it may not reset.
[[nodiscard]] Result<Repair> plan_repair(FileSystem& fs, const Path& damaged, const std::vector<std::string>& copies,
                                         bool reset_moments, const OpenOptions& options);

}  // namespace ckpt::edit
