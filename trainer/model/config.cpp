#include "trainer/model/config.h"

#include <limits>

#include "trainer/model/parameters.h"

namespace ckpt {
namespace {

// Twelve storages a layer stay far below a file's limit, and the parameters with their moments below 2^63 bytes.
constexpr std::uint64_t kMostLayers = std::uint64_t{1} << 14;
constexpr std::uint64_t kMostChannels = std::uint64_t{1} << 20;
constexpr std::uint64_t kMostTokens = std::numeric_limits<std::int32_t>::max();

Status check_size(std::string_view flag, std::uint64_t value, std::uint64_t most) {
  if (value >= 1 && value <= most) return {};
  return fail(Code::BadUsage, "--{} is {}, but must be from 1 to {}.", flag, value, most);
}

}  // namespace

Status check_config(const ModelConfig& config) {
  CKPT_TRY(check_size("layers", config.layers, kMostLayers));
  CKPT_TRY(check_size("heads", config.heads, kMostChannels));
  CKPT_TRY(check_size("channels", config.channels, kMostChannels));
  CKPT_TRY(check_size("context", config.context, kMostTokens));
  CKPT_TRY(check_size("vocab", config.vocab, kMostTokens));
  if (config.channels % config.heads != 0) {
    return fail(Code::BadUsage, "--channels {} is not divisible by --heads {}. Each head takes an equal share of them.",
                config.channels, config.heads);
  }
  return {};
}

Plan gpt2_plan(const ModelConfig& config) {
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
