#include "trainer/model/conventions/architecture.h"

#include <algorithm>
#include <cmath>
#include <limits>

namespace ckpt {
namespace {

using C = ModelConfig;
using Kind = ModelTensor::Kind;

struct SizeRule {
  const char* key;
  std::uint64_t C::*member;
  std::uint64_t most;
};

// Sixteen storages a layer stay far below a file's limit, and the parameters with their moments below 2^63 bytes.
constexpr std::uint64_t kMostWidth = std::uint64_t{1} << 20;
constexpr std::uint64_t kMostTokens = std::numeric_limits<std::int32_t>::max();
constexpr auto kSizes = std::to_array<SizeRule>({{"layers", &C::layers, 1 << 14},
                                                 {"heads", &C::heads, kMostWidth},
                                                 {"channels", &C::channels, kMostWidth},
                                                 {"context", &C::context, kMostTokens},
                                                 {"vocab", &C::vocab, kMostTokens},
                                                 {"kv_heads", &C::kv_heads, kMostWidth},
                                                 {"head_size", &C::head_size, kMostWidth},
                                                 {"hidden", &C::hidden, 4 * kMostWidth},
                                                 {"norm_groups", &C::norm_groups, kMostWidth}});

Status check_sizes(const C& config) {
  const bool splits_channels = config.heads != 0 && config.head_size == config.channels / config.heads;
  if (splits_channels && config.channels % config.heads != 0) {
    return fail(Code::BadUsage, "--channels {} is not divisible by --heads {}. Each head takes an equal share of them.",
                config.channels, config.heads);
  }
  for (const SizeRule& rule : kSizes) {
    if (const std::uint64_t size = config.*rule.member; size < 1 || size > rule.most) {
      std::string flag = rule.key;
      std::ranges::replace(flag, '_', '-');
      return fail(Code::BadUsage, "--{} is {}, but must be from 1 to {}.", flag, size, rule.most);
    }
  }
  if (config.query_width() <= kMostWidth) return {};
  return fail(Code::BadUsage, "the heads are {} wide together, past the limit of {}.", config.query_width(),
              kMostWidth);
}

class TensorList {
 public:
  explicit TensorList(const C& config) : config_(config) {}

  void add(std::string name, Shape shape, Kind kind) { tensors.push_back({std::move(name), std::move(shape), kind}); }

  void linear(const std::string& name, std::uint64_t outputs, std::uint64_t inputs, Kind kind = Kind::matrix) {
    add(name + ".weight", {outputs, inputs}, kind);
    if (config_.arch == Arch::gpt2) add(name + ".bias", {outputs}, Kind::bias);
  }

  void projection(const std::string& name, std::uint64_t outputs) {
    add(name + ".weight", {outputs, config_.channels}, Kind::matrix);
    if (config_.has_qkv_bias()) add(name + ".bias", {outputs}, Kind::bias);
  }

  void norm(const std::string& name) {
    add(name + ".weight", {config_.channels}, Kind::scale);
    if (config_.norm != NormKind::rms) add(name + ".bias", {config_.channels}, Kind::bias);
    if (config_.norm != NormKind::batch) return;
    add(name + ".running_mean", {config_.channels}, Kind::running_mean);
    add(name + ".running_var", {config_.channels}, Kind::running_variance);
  }

  std::vector<ModelTensor> tensors;

 private:
  const C& config_;
};

void list_gpt2(const C& c, TensorList& list) {
  list.add("wte.weight", {c.vocab, c.channels}, Kind::matrix);
  list.add("wpe.weight", {c.context, c.channels}, Kind::matrix);
  for (std::uint64_t layer = 0; layer < c.layers; ++layer) {
    const std::string block = fmt::format("h.{}.", layer);
    list.norm(block + "ln_1");
    list.projection(block + "attn.c_attn", c.qkv_width());
    list.linear(block + "attn.c_proj", c.channels, c.query_width(), Kind::output_matrix);
    list.norm(block + "ln_2");
    list.linear(block + "mlp.c_fc", c.hidden, c.channels);
    list.linear(block + "mlp.c_proj", c.channels, c.hidden, Kind::output_matrix);
  }
  list.norm("ln_f");
}

void list_llama(const C& c, TensorList& list) {
  list.add("model.embed_tokens.weight", {c.vocab, c.channels}, Kind::matrix);
  for (std::uint64_t layer = 0; layer < c.layers; ++layer) {
    const std::string block = fmt::format("model.layers.{}.", layer);
    list.projection(block + "self_attn.q_proj", c.query_width());
    list.projection(block + "self_attn.k_proj", c.key_width());
    list.projection(block + "self_attn.v_proj", c.key_width());
    list.linear(block + "self_attn.o_proj", c.channels, c.query_width(), Kind::output_matrix);
    if (c.has_head_norms()) {
      list.add(block + "self_attn.q_norm.weight", {c.head_size}, Kind::scale);
      list.add(block + "self_attn.k_norm.weight", {c.head_size}, Kind::scale);
    }
    list.linear(block + "mlp.gate_proj", c.hidden, c.channels);
    list.linear(block + "mlp.up_proj", c.hidden, c.channels);
    list.linear(block + "mlp.down_proj", c.channels, c.hidden, Kind::output_matrix);
    list.norm(block + "input_layernorm");
    list.norm(block + "post_attention_layernorm");
  }
  list.norm("model.norm");
}

constexpr auto kScalingKeys = std::to_array<std::pair<const char*, double RotaryScaling::*>>(
    {{"factor", &RotaryScaling::factor},
     {"low_freq_factor", &RotaryScaling::low_turns},
     {"high_freq_factor", &RotaryScaling::high_turns},
     {"original_max_position_embeddings", &RotaryScaling::original_context}});

Status check_scaling(const RotaryScaling& scaling) {
  constexpr double kLeast = 1e-6;  // within these bounds, nothing overflows in f32
  for (const auto& [key, member] : kScalingKeys) {
    if (scaling.*member >= kLeast && scaling.*member <= kMostTokens) continue;
    return fail(Code::BadUsage, "the scaling of rotary positions needs a positive {} below 2^31.", key);
  }
  if (scaling.high_turns - scaling.low_turns >= kLeast) return {};
  return fail(Code::BadUsage, "the scaling of rotary positions needs a high_freq_factor above its low_freq_factor.");
}

}  // namespace

std::optional<Arch> find_arch(const Value& name) {
  const auto* const found = std::ranges::find_if(kArchNames, [&](const char* known) { return name == known; });
  return found != kArchNames.end() ? std::optional(static_cast<Arch>(found - kArchNames.begin())) : std::nullopt;
}

const char* arch_name(Arch arch) { return kArchNames.at(static_cast<std::size_t>(arch)); }

const char* arch_title(Arch arch) {
  return std::array{"GPT-2", "Llama", "Qwen2", "Qwen3"}.at(static_cast<std::size_t>(arch));
}

Value::Map scaling_value(const RotaryScaling& scaling) {
  Value::Map map;
  for (const auto& [key, member] : kScalingKeys) {
    const double number = scaling.*member;
    const bool whole = member == &RotaryScaling::original_context && number == std::floor(number);
    map.push_back({key, whole ? Value(static_cast<std::uint64_t>(number)) : Value(number)});
  }
  return map;
}

RotaryScaling scaling_from(const Value& value) {
  RotaryScaling scaling;
  for (const auto& [key, member] : kScalingKeys) scaling.*member = value[key].number().value_or(0);
  return scaling;
}

Status check_config(const C& config) {
  CKPT_TRY(check_sizes(config));
  if (config.heads % config.kv_heads != 0) {
    return fail(Code::BadUsage, "--heads {} is not divisible by --kv-heads {}.", config.heads, config.kv_heads);
  }
  if (config.arch == Arch::gpt2 && config.kv_heads != config.heads) {
    return fail(Code::BadUsage,
                "GPT-2's heads each have their own keys and values. --kv-heads needs --arch llama, qwen2 or qwen3.");
  }
  if (config.arch == Arch::gpt2 && config.query_width() != config.channels) {
    return fail(Code::BadUsage,
                "GPT-2's heads share out its channels. --head-size needs --arch llama, qwen2 or qwen3.");
  }
  if (config.is_llama_like() && config.head_size % 2 != 0) {
    return fail(Code::BadUsage,
                "rotary positions turn pairs of channels, but a head has {}. Change --heads or --head-size.",
                config.head_size);
  }
  if (config.norm != NormKind::group && config.norm_groups != 1) {
    return fail(Code::BadUsage, "--norm-groups needs --norm group.");
  }
  if (config.channels % config.norm_groups != 0) {
    return fail(Code::BadUsage, "--channels {} is not divisible by --norm-groups {}.", config.channels,
                config.norm_groups);
  }
  if (!(config.rope_theta >= 1 && std::isfinite(config.rope_theta))) {
    return fail(Code::BadUsage, "--rope-theta is {}, but must be at least 1.", config.rope_theta);
  }
  if (!(config.norm_eps >= 0 && config.norm_eps < 1)) {
    return fail(Code::BadUsage, "the norm's epsilon is {}, but must be from 0 to below 1.", config.norm_eps);
  }
  return config.rope_scaling ? check_scaling(*config.rope_scaling) : Status();
}

Status check_seq(std::uint64_t seq, std::uint64_t context) {
  if (seq <= context) return {};
  return fail(Code::BadUsage, "--seq {} is beyond the model's context of {} tokens.", seq, context);
}

Value config_value(const C& config) {
  Value::Map map{{"arch", arch_name(config.arch)}};
  for (const SizeRule& rule : kSizes) map.push_back({rule.key, config.*rule.member});
  map.push_back({"norm", kNormNames.at(static_cast<std::size_t>(config.norm))});
  map.push_back({"norm_eps", config.norm_eps});
  map.push_back({"tied", config.tied});
  if (config.is_llama_like()) map.push_back({"rope_theta", config.rope_theta});
  if (config.rope_scaling) map.push_back({"rope_scaling", scaling_value(*config.rope_scaling)});
  return map;
}

Result<C> config_from(const Value& value) {
  // Five sizes alone describe the plain GPT-2.
  if (const auto* map = value.as<Value::Map>(); value["arch"] == "gpt2" && map->size() == 6) {
    const auto size = [&](const char* key) { return value[key].count().value_or(0); };
    return config_from(config_value({size("layers"), size("heads"), size("channels"), size("context"), size("vocab")}));
  }
  const std::optional<Arch> arch = find_arch(value["arch"]);
  const std::size_t norm =
      std::ranges::find_if(kNormNames, [&](const char* name) { return value["norm"] == name; }) - kNormNames.begin();
  if (!arch || norm == kNormNames.size()) {
    return fail(Code::Unsupported, "the model's architecture or norm is not one that this version knows.");
  }
  C config{.arch = *arch, .norm = static_cast<NormKind>(norm), .tied = value["tied"] == true};
  for (const SizeRule& rule : kSizes) config.*rule.member = value[rule.key].count().value_or(0);
  config.norm_eps = value["norm_eps"].number().value_or(-1);
  if (config.is_llama_like()) config.rope_theta = value["rope_theta"].number().value_or(0);
  if (!value["rope_scaling"].is_null()) config.rope_scaling = scaling_from(value["rope_scaling"]);
  if (const Status valid = check_config(config); !valid) {
    return fail(Code::MalformedFile, "the model's sizes are impossible: {}", valid.error().message);
  }
  return config;
}

std::vector<ModelTensor> model_tensors(const C& config) {
  TensorList list(config);
  (config.arch == Arch::gpt2 ? list_gpt2 : list_llama)(config, list);
  if (!config.tied) list.add(kHeadName, {config.vocab, config.channels}, Kind::matrix);
  return std::move(list.tensors);
}

}  // namespace ckpt
