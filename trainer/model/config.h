// The sizes of a GPT-2, and the plan of its parameters.
#pragma once

#include <cstdint>

#include "format/layout/plan.h"
#include "format/result.h"

namespace ckpt {

struct ModelConfig {
  std::uint64_t layers = 0, heads = 0, channels = 0, context = 0, vocab = 0;

  bool operator==(const ModelConfig&) const = default;
};

// Everything else in this folder expects a configuration that passes. No size of its parameters then overflows.
[[nodiscard]] Status check_config(const ModelConfig& config);

// Trainable f32 storages in model order, under Hugging Face's names. Matrices are [out, in].
[[nodiscard]] Plan gpt2_plan(const ModelConfig& config);

}  // namespace ckpt
