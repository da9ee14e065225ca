#pragma once

#include "format/io/object_store.h"

namespace ckpt {

// The store's objects as files to read and remove. A folder is what keys start with: it is there while it has an
// object, and needs no making or syncing. What a store lacks, such as rename and locks, fails with UnfitFileSystem.
[[nodiscard]] std::shared_ptr<FileSystem> object_files(std::shared_ptr<ObjectStore> store);

}  // namespace ckpt
