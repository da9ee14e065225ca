#pragma once

#include "format/io/object_store.h"

namespace ckpt {

// An object as it is now, read by ranges. One request opens it, and brings its start. Once File::read_part has gone
// through neighbouring bytes for a while, what follows them is fetched ahead, in large ranges side by side; but never
// past the end of the tensor in which that reading began, unless it goes on into the next.
[[nodiscard]] Result<std::unique_ptr<File>> open_download(std::shared_ptr<ObjectStore> store, const Path& path);

}  // namespace ckpt
