// PyTorch's names for the dtypes.
#pragma once

#include <optional>
#include <string_view>

#include "format/layout/dtype.h"

namespace ckpt::foreign {

struct TorchType {
  DType dtype;
  std::string_view name;     // torch.NAME
  std::string_view storage;  // torch.STORAGE; empty where its tensors use an untyped storage
};

[[nodiscard]] const TorchType& torch_type(DType dtype);

// From the full name of a global: "torch.float32", "torch.FloatStorage". An untyped storage holds u8.
[[nodiscard]] std::optional<DType> dtype_of_global(std::string_view global);
[[nodiscard]] std::optional<DType> dtype_of_storage(std::string_view global);

}  // namespace ckpt::foreign
