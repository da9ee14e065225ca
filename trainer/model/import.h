// Finding a model in a Source, whatever that calls its tensors, and loading it into a State.
#pragma once

#include "trainer/model/config.h"
#include "trainer/model/conventions/find.h"

namespace ckpt {

struct Import : FoundModel {
  Plan plan;  // model_plan(config), with the source's roles, steps and initialisation; a storage for each tensor
};

[[nodiscard]] Result<Import> find_import(const Source& source);

enum class Take { weights, weights_and_moments };

// The source that the import was found in must still be open. The State's plan starts with the import's, perhaps with
// other roles, and with weights in the dtype that the source has.
[[nodiscard]] Status load_import(const Import& import, Take take, const State& state, const Work& work);

}  // namespace ckpt
