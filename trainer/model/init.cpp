#include "trainer/model/init.h"

#include <algorithm>

#include "trainer/model/parameters.h"
#include "trainer/model/torch_normal.h"

namespace ckpt {

void initialise_gpt2(const ModelConfig& config, std::uint32_t seed, State& state) {
  TorchNormal normal(seed);
  for (const ParameterSpec& spec : parameter_specs(config)) {
    const std::optional<std::size_t> storage = state.find(spec.name);
    if (!storage) continue;
    const std::span<float> values = state.floats(*storage);
    if (spec.start.deviation != 0) {
      normal.fill(values, spec.start.deviation);
    } else {
      std::fill(values.begin(), values.end(), spec.start.constant);
    }
  }
}

}  // namespace ckpt
