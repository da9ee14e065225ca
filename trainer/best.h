// The step that --keep-best keeps. It follows from the log, so no checkpoint depends on it.
#pragma once

#include <optional>

#include "format/run/survey.h"

namespace ckpt {

struct Best {
  std::uint64_t step;
  float loss;
};

// Of the steps that a resume from this survey leaves in the folder, the first with the lowest validation loss.
[[nodiscard]] Result<std::optional<Best>> find_best(FileSystem& fs, const Path& folder, const Survey& survey);

}  // namespace ckpt
