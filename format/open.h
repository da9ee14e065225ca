// From a path to a Source, in whichever format its content shows.
#pragma once

#include <functional>
#include <memory>

#include "format/file/examine.h"
#include "format/run/survey.h"

namespace ckpt {

struct OpenOptions {
  HealthCheck check;  // which steps of a run folder are usable
  Work work;
  std::function<void(const Skipped&)> on_skip;  // told of each newer step of a run folder that is passed over
};

// Whether the path is a folder of our own steps, as opposed to a file or another program's folder.
[[nodiscard]] Result<bool> is_run_folder(FileSystem& fs, const Path& path);

[[nodiscard]] Result<std::unique_ptr<Source>> open_latest(FileSystem& fs, const Path& folder,
                                                          const OpenOptions& options);

// A run folder means its newest usable step.
[[nodiscard]] Result<std::unique_ptr<Source>> open_source(FileSystem& fs, const Path& path, const OpenOptions& options);

}  // namespace ckpt
