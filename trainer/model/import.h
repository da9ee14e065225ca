// Finding a GPT-2 in a Source, whatever that calls its tensors, and loading it into a State.
#pragma once

#include <vector>

#include "format/file/source.h"
#include "trainer/model/config.h"

namespace ckpt {

// Where one of our parameters lies in the source: some formats stack all layers in one tensor, or pad its end.
struct Origin {
  std::size_t storage;
  std::uint64_t first_element;
};

struct Import {
  ModelConfig config;
  Plan plan;                    // gpt2_plan(config), with the source's roles, steps and initialisation
  std::vector<Origin> origins;  // by storage of that plan
};

// The "model" entry of a trainer's metadata.
[[nodiscard]] Value config_value(const ModelConfig& config);

// From the manifest alone.
[[nodiscard]] Result<Import> find_gpt2(const Source& source);

enum class Take { weights, weights_and_moments };

// The State's plan starts with the import's, perhaps with other roles.
[[nodiscard]] Status load_gpt2(const Source& source, const Import& import, Take take, const State& state,
                               const Work& work);

}  // namespace ckpt
