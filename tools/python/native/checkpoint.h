#pragma once

#include <memory>

#include "format/file/source.h"

namespace ckpt::python {

// ckpt._native.Checkpoint.
struct Checkpoint {
  std::shared_ptr<const Source> source;
};

}  // namespace ckpt::python
