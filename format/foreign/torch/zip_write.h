#pragma once

#include <optional>
#include <string>
#include <vector>

#include "format/foreign/core/export.h"

namespace ckpt::foreign {

// Its data is a tensor of the export, or else the literal.
struct ZipEntry {
  std::string name;
  std::string literal;
  std::optional<TensorId> tensor;
  DType dtype = DType::u8;
  std::uint64_t bytes = 0;  // of the tensor
};

// Stored entries whose data is aligned to 64 bytes, with their CRCs.
[[nodiscard]] OutFile plan_zip(const Export& out, std::string name, std::vector<ZipEntry> entries);

}  // namespace ckpt::foreign
