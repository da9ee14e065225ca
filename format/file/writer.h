// Writes any Source as a .ckpt file. Equal manifests and field bits give equal files, on any number of threads.
#pragma once

#include <optional>

#include "format/file/examine.h"
#include "format/io/files.h"

namespace ckpt {

struct Written {
  std::uint64_t file_bytes;
  Digest root;
  std::optional<Error> unhealthy;  // the first such finding; the file is written all the same
};

// Reads each piece once, lowest first. A piece is hashed, judged and written from one private copy, so the file agrees
// with its digests whatever happens to the source meanwhile. The file appears by rename, durably, or not at all.
// A retry goes into a new file, and takes what it can from the failed attempt, since the source may have moved on.
[[nodiscard]] Result<Written> write_checkpoint(FileSystem& fs, const Path& path, const Source& source,
                                               const HealthCheck& check, const Work& work, const Retry& retry = {});

// What write_checkpoint would return, without a file.
[[nodiscard]] Result<Written> hash_checkpoint(const Source& source, const HealthCheck& check, const Work& work);

}  // namespace ckpt
