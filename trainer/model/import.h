// Finding a GPT-2 in a Source, whatever that calls its tensors, and loading it into a State.
#pragma once

#include <vector>

#include "format/file/source.h"
#include "format/foreign/model/find.h"
#include "trainer/model/config.h"

namespace ckpt {

struct Import {
  ModelConfig config;
  Plan plan;                                    // model_plan(config), with the source's roles, steps and initialisation
  std::vector<foreign::Gpt2Parameter> origins;  // by storage of that plan
};

// It reads no tensor.
[[nodiscard]] Result<Import> find_import(const Source& source);

enum class Take { weights, weights_and_moments };

// The State's plan starts with the import's, perhaps with other roles.
[[nodiscard]] Status load_import(const Source& source, const Import& import, Take take, const State& state,
                                 const Work& work);

}  // namespace ckpt
