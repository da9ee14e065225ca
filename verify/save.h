// Saving one file outside a run, without costing the last good state.
#pragma once

#include <optional>

#include "format/io/file_system.h"
#include "format/run/shard.h"

namespace ckpt {

// Collective. Returns why the state is unhealthy, if it is; or that it may be, for NaN in a buffer with no earlier file
// to compare. An unhealthy state replaces a checkpoint only if that one is damaged or unhealthy too, or with
// `allow_unhealthy`.
[[nodiscard]] Result<std::optional<Error>> save_checkpoint(FileSystem& fs, const Path& path, const Shard& shard,
                                                           bool allow_unhealthy, const Work& work,
                                                           Ranks& ranks = Ranks::alone());

}  // namespace ckpt
