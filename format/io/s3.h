#pragma once

#include "format/io/object_store.h"

namespace ckpt {

// S3, or a store like it, for paths of the form s3://BUCKET/KEY. It reads the environment now, and sends nothing yet.
[[nodiscard]] Result<std::shared_ptr<ObjectStore>> connect_to_s3();

}  // namespace ckpt
