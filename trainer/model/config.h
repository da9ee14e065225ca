// The plan of a model's tensors, and how they start.
#pragma once

#include <cstdint>

#include "format/file/state.h"
#include "format/foreign/model/architecture.h"

namespace ckpt {

// A storage of f32 for each of model_tensors(config): trainable, but for batch norm's running statistics.
[[nodiscard]] Plan model_plan(const ModelConfig& config);

}  // namespace ckpt
