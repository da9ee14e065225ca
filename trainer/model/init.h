#pragma once

#include <cstdint>

#include "format/file/state.h"
#include "trainer/model/config.h"

namespace ckpt {

// Gives the parameters GPT-2's starting values, drawn in model order as PyTorch would after manual_seed(seed). The
// bytes are the same on every CPU. The State holds the storages of model_plan(config); any that it lacks is passed
// over.
void initialise_gpt2(const ModelConfig& config, std::uint32_t seed, State& state);

}  // namespace ckpt
