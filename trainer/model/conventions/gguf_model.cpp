#include "trainer/model/conventions/gguf_model.h"

#include <cmath>
#include <map>

#include "format/base/value_access.h"
#include "format/layout/floats.h"
#include "trainer/model/conventions/config_reader.h"

namespace ckpt {
namespace {

constexpr const char* kWhere = "the GGUF metadata";

// GGUF has 1e-5 as an f32. Its shortest decimal is the number that the model's author wrote.
double as_written(double number) {
  return parse_amount(fmt::format("{}", static_cast<float>(number))).value_or(number);
}

void read_gguf_rope(ConfigReader& reader, ModelConfig& config) {
  config.rope_theta = as_written(reader.number("rope.freq_base", 10000.0));
  reader.only("rope.dimension_count", {config.head_size});
  // Linear scaling by 1, or by the 0 that stands for no factor, changes nothing.
  reader.only("rope.scaling.type", {"none", "linear"});
  for (const char* factor : {"rope.scaling.factor", "rope.scale_linear"}) reader.only(factor, {1.0, 0.0});
  reader.only("rope.scaling.attn_factor", {1.0});
}

// The list of llama.cpp's options only grows, so one that we do not know must be switched off.
void refuse_other_keys(ConfigReader& reader, const Value::Map& metadata, const std::string& prefix) {
  for (const char* harmless :
       {"vocab_size", "tensor_data_layout", "rope.scaling.original_context_length", "rope.scaling.finetuned"}) {
    reader.get(harmless);
  }
  for (const Value::Pair& pair : metadata) {
    const std::string key = key_text(pair.key);
    if (!key.starts_with(prefix) || reader.was_read(key) || pair.value == false || pair.value.number() == 0.0) continue;
    reader.refuse(not_implemented(kWhere, key, pair.value, ""));
  }
}

// GGUF keeps only the outcome of the scaling. Every published Llama 3 has the same bounds, and differs in its factor.
Result<RotaryScaling> read_scaling(const Source& source, std::size_t index, const ModelConfig& config) {
  const Failure unknown =
      fail(Code::Unsupported, "{} scales the rotary positions otherwise than Llama 3 does, which is not implemented.",
           kGgufScalingName);
  const Storage& storage = source.catalog().plan()[index];
  std::vector<float> divisors(config.head_size / 2);
  if (config.arch != Arch::llama || !converts_to_f32(storage.dtype) || storage.shape != Shape{divisors.size()})
    return unknown;
  std::vector<std::byte> bytes(source.catalog().field(index).bytes);
  CKPT_TRY(read_range(source, index, 0, bytes));
  to_f32(storage.dtype, bytes, divisors);
  const double tolerance =
      dtype_width(storage.dtype) < sizeof(float) ? 0x1p-7 : 1e-4;  // `ckpt edit` may have cast them
  const RotaryScaling scaling{.factor = as_written(divisors.back())};
  if (!(scaling.factor >= 1 && scaling.factor <= 1 << 20)) return unknown;
  for (std::size_t pair = 0; pair < divisors.size(); ++pair) {
    const double exponent = static_cast<double>(pair) / static_cast<double>(divisors.size());
    const auto frequency = static_cast<float>(std::pow(config.rope_theta, -exponent));
    if (!(std::abs(divisors[pair] * scaling.scaled(frequency) / frequency - 1) < tolerance)) return unknown;
  }
  return scaling;
}

}  // namespace

Result<ModelConfig> read_gguf_config(const Source& source) {
  const Catalog& catalog = source.catalog();
  const Value& metadata = catalog.manifest().metadata;
  if (metadata["split.count"].count() > 1U) {
    return fail(Code::MissingShard, "this is one part of a split model. `ckpt validate` says which others it lacks.");
  }
  const std::optional<Arch> arch = find_arch(metadata[kGgufArchitectureKey]);
  if (!arch) return not_implemented(kWhere, kGgufArchitectureKey, metadata[kGgufArchitectureKey], kKnownArchs);
  const std::string prefix = fmt::format("{}.", arch_name(*arch));
  ConfigReader reader(metadata, kWhere, prefix);
  ModelConfig config{.layers = reader.size("block_count"),
                     .heads = reader.size("attention.head_count"),
                     .channels = reader.size("embedding_length"),
                     .context = reader.size("context_length"),
                     .arch = *arch};
  const bool llama = config.is_llama_like();
  const std::optional<std::size_t> table = catalog.find("token_embd.weight");
  if (!table || catalog.plan()[*table].shape.empty()) {
    return fail(Code::PlanMismatch, "the model lacks the matrix token_embd.weight.");
  }
  config.vocab = catalog.plan()[*table].shape.front();
  config.tied = !catalog.find("output.weight");
  config.hidden = reader.size("feed_forward_length");
  config.kv_heads = reader.size("attention.head_count_kv", config.heads);
  config.head_size = reader.size("attention.key_length", config.head_size);
  config.norm_eps =
      as_written(reader.number(llama ? "attention.layer_norm_rms_epsilon" : "attention.layer_norm_epsilon"));
  reader.only("attention.value_length", {config.head_size});
  reader.only("attention.causal", {true});
  if (llama) read_gguf_rope(reader, config);
  refuse_other_keys(reader, *metadata.as<Value::Map>(), prefix);
  CKPT_TRY(reader.finish(config));
  if (const std::optional<std::size_t> divisors = catalog.find(kGgufScalingName)) {
    config.rope_scaling = CKPT_TRY(read_scaling(source, *divisors, config));
  }
  return config;
}

std::string gguf_name(Arch arch, std::string_view name) {
  static const std::map<std::string_view, std::string_view> modules{{"lm_head", "output"},
                                                                    {"wte", "token_embd"},
                                                                    {"wpe", "position_embd"},
                                                                    {"ln_1", "attn_norm"},
                                                                    {"attn.c_attn", "attn_qkv"},
                                                                    {"attn.c_proj", "attn_output"},
                                                                    {"ln_2", "ffn_norm"},
                                                                    {"mlp.c_fc", "ffn_up"},
                                                                    {"mlp.c_proj", "ffn_down"},
                                                                    {"ln_f", "output_norm"},
                                                                    {"model.embed_tokens", "token_embd"},
                                                                    {"input_layernorm", "attn_norm"},
                                                                    {"self_attn.q_proj", "attn_q"},
                                                                    {"self_attn.k_proj", "attn_k"},
                                                                    {"self_attn.v_proj", "attn_v"},
                                                                    {"self_attn.o_proj", "attn_output"},
                                                                    {"self_attn.q_norm", "attn_q_norm"},
                                                                    {"self_attn.k_norm", "attn_k_norm"},
                                                                    {"post_attention_layernorm", "ffn_norm"},
                                                                    {"mlp.gate_proj", "ffn_gate"},
                                                                    {"mlp.up_proj", "ffn_up"},
                                                                    {"mlp.down_proj", "ffn_down"},
                                                                    {"model.norm", "output_norm"}};
  std::string block;
  if (const std::string_view layers = arch == Arch::gpt2 ? "h." : "model.layers."; name.starts_with(layers)) {
    const std::size_t end = name.find('.', layers.size()) + 1;
    block = fmt::format("blk.{}", name.substr(layers.size(), end - layers.size()));
    name.remove_prefix(end);
  }
  const std::size_t dot = name.rfind('.');
  return fmt::format("{}{}{}", block, modules.at(name.substr(0, dot)), name.substr(dot));
}

// Our rows i and i + head_rows / 2 are its rows 2 i and 2 i + 1.
View with_rotary_halves(View matrix, std::uint64_t head_rows) {
  const Shape shape = matrix.shape;
  const View pairs = reshape(std::move(matrix), {shape.front() / head_rows, head_rows / 2, 2, shape.back()});
  return reshape(permute(pairs, {0, 2, 1, 3}), shape);
}

}  // namespace ckpt
