// Finding a model in a Source, whatever that calls its tensors, and loading it into a State.
#pragma once

#include "format/file/source.h"
#include "format/foreign/model/find.h"
#include "trainer/model/config.h"

namespace ckpt {

struct Import {
  ModelConfig config;
  Plan plan;                   // model_plan(config), with the source's roles, steps and initialisation
  foreign::FoundModel origin;  // its tensors are by storage of that plan
};

[[nodiscard]] Result<Import> find_import(const Source& source);

enum class Take { weights, weights_and_moments };

// From the source that the import was found in. The State's plan starts with the import's, perhaps with other roles.
[[nodiscard]] Status load_import(const Source& source, const Import& import, Take take, const State& state,
                                 const Work& work);

}  // namespace ckpt
