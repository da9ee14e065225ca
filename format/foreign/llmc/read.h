#pragma once

#include <memory>

#include "format/file/source.h"
#include "format/io/file_system.h"

namespace ckpt::foreign {

// A model file alone: version 3 (f32) or 5 (bf16).
[[nodiscard]] Result<std::unique_ptr<Source>> open_llmc_model(FileSystem& fs, const Path& path);

// One step of a run folder: its model and every rank's state, and the folder's files that are of no step.
[[nodiscard]] Result<std::unique_ptr<Source>> open_llmc_step(FileSystem& fs, const Path& folder, std::uint64_t step);

}  // namespace ckpt::foreign
