#include "trainer/model/config.h"

#include "trainer/model/parameters.h"

namespace ckpt {

Plan model_plan(const ModelConfig& config) {
  Plan plan;
  for (const ParameterSpec& spec : parameter_specs(config)) {
    plan.push_back({.name = spec.name,
                    .role = Role::trainable,
                    .dtype = DType::f32,
                    .shape = spec.shape,
                    .init = spec.start.text()});
  }
  plan.front().aliases = {"lm_head.weight"};
  return plan;
}

}  // namespace ckpt
