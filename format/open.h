// From a path to a Source, in whichever format its content shows.
#pragma once

#include <functional>
#include <memory>
#include <string>
#include <vector>

#include "format/file/examine.h"
#include "format/run/joint_reading.h"

namespace ckpt {

struct OpenOptions {
  HealthCheck check;  // which steps of a run folder are usable
  Work work;
  std::function<void(const Skipped&)> on_skip;  // told of each newer step of a run folder that is passed over
  std::vector<std::string> param_names;  // if any: what the parameters of a file's PyTorch optimizers are, in turn
  std::optional<Wanted> wanted;          // the step of a run folder, if not the newest
  JointReading* reading = nullptr;       // shares the verifying with other ranks
};

// Whether the path is a folder of our own steps, as opposed to a file or another program's folder.
[[nodiscard]] Result<bool> is_run_folder(FileSystem& fs, const Path& path);

[[nodiscard]] Result<std::unique_ptr<Source>> open_latest(FileSystem& fs, const Path& folder,
                                                          const OpenOptions& options);

// The checkpoints in another program's run folder, oldest first; none if the path is anything else.
[[nodiscard]] Result<std::vector<Path>> foreign_steps(FileSystem& fs, const Path& path);

// The newest `count` usable steps of our run folder or another program's, oldest first. NoUsableStep if it has fewer.
[[nodiscard]] Result<std::vector<std::unique_ptr<Source>>> open_last_steps(FileSystem& fs, const Path& folder,
                                                                           std::uint64_t count,
                                                                           const OpenOptions& options);

// A run folder means its newest usable step.
[[nodiscard]] Result<std::unique_ptr<Source>> open_source(FileSystem& fs, const Path& path, const OpenOptions& options);

// The same for a load that must change nothing after damage: every byte has been read once, and is as it was written.
// A step of a run is healthy too.
[[nodiscard]] Result<std::unique_ptr<Source>> open_verified(FileSystem& fs, const Path& path,
                                                            const OpenOptions& options);

// Collective. Every rank gets the checkpoint that the leader's open_verified() or open_source() gives, or the same
// failure. Between them they verify it once. Only the leader is told of skipped steps.
[[nodiscard]] Result<std::unique_ptr<Source>> open_together(Ranks& ranks, FileSystem& fs, const Path& path,
                                                            OpenOptions options, bool verify);

}  // namespace ckpt
