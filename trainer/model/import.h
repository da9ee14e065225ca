// Finding a GPT-2 in a Source, whatever that calls its tensors, and loading it into a State.
#pragma once

#include <vector>

#include "format/file/source.h"
#include "format/foreign/gpt2/find.h"
#include "trainer/model/config.h"

namespace ckpt {

struct Import {
  ModelConfig config;
  Plan plan;                                    // gpt2_plan(config), with the source's roles, steps and initialisation
  std::vector<foreign::Gpt2Parameter> origins;  // by storage of that plan
};

// The "model" entry of a trainer's metadata.
[[nodiscard]] Value config_value(const ModelConfig& config);

// It reads no tensor.
[[nodiscard]] Result<Import> find_gpt2(const Source& source);

enum class Take { weights, weights_and_moments };

// The State's plan starts with the import's, perhaps with other roles.
[[nodiscard]] Status load_gpt2(const Source& source, const Import& import, Take take, const State& state,
                               const Work& work);

}  // namespace ckpt
