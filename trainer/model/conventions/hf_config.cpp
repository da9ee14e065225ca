#include "trainer/model/conventions/hf_config.h"

#include "format/base/value_access.h"
#include "format/foreign/torch/types.h"
#include "trainer/model/conventions/config_reader.h"

namespace ckpt {
namespace {

using C = ModelConfig;

struct SizeKey {
  std::uint64_t C::*member;
  const char *gpt2, *llama;  // GPT-2 also answers to Llama's key, which then wins
  std::uint64_t gpt2_default, llama_default, qwen_default;
};

constexpr auto kSizeKeys =
    std::to_array<SizeKey>({{&C::context, "n_positions", "max_position_embeddings", 1024, 2048, 32768},
                            {&C::vocab, "vocab_size", "vocab_size", 50257, 32000, 151936},
                            {&C::layers, "n_layer", "num_hidden_layers", 12, 32, 32},
                            {&C::heads, "n_head", "num_attention_heads", 12, 32, 32},
                            {&C::channels, "n_embd", "hidden_size", 768, 4096, 4096}});

// What a key may say, if it says anything, in a model that we compute.
struct Option {
  const char* key;
  Value::List allowed;
};

std::vector<Option> plain_options(Arch arch) {
  const Option silu{"hidden_act", {"silu", "swish"}};
  if (arch == Arch::llama) return {silu, {"attention_bias", {false}}, {"mlp_bias", {false}}};
  if (arch == Arch::qwen2) return {silu, {"use_sliding_window", {false}}};
  if (arch == Arch::qwen3) return {silu, {"use_sliding_window", {false}}, {"attention_bias", {false}}};
  return {{"activation_function", {"gelu_new", "gelu_pytorch_tanh", "gelu_fast"}},
          {"scale_attn_weights", {true}},
          {"scale_attn_by_inverse_layer_idx", {false}},
          {"add_cross_attention", {false}}};
}

constexpr const char* kOriginalContextKey = "original_max_position_embeddings";

// As transformers does: rope_scaling replaces rope_parameters, and a base in either replaces the one outside.
void read_rope(ConfigReader& reader, C& config) {
  const char* key = reader.get("rope_scaling").is_null() || reader.get("rope_scaling") == Value::Map()
                        ? "rope_parameters"
                        : "rope_scaling";
  const Value& rope = reader.get(key);
  const Value& type = rope["rope_type"].is_null() ? rope["type"] : rope["rope_type"];
  const bool scaled = type == "llama3";
  const Value scaling_keys = scaled ? scaling_value({}) : Value::Map();
  const auto is_known = [&](const Value::Pair& pair) {
    if (pair.value.is_null()) return true;
    if (pair.key == "rope_type" || pair.key == "type") return pair.value == (scaled ? "llama3" : "default");
    if (pair.key == "rope_theta" || !scaling_keys[key_text(pair.key)].is_null()) return pair.value.number().has_value();
    return (pair.key == "partial_rotary_factor" || pair.key == "factor") && pair.value.number() == 1.0;
  };
  const auto* entries = rope.as<Value::Map>();
  if (entries != nullptr ? !std::ranges::all_of(*entries, is_known) : !rope.is_null()) {
    reader.refuse(not_implemented(kHfConfigName, key, rope, "; only the types default and llama3 are"));
  }
  reader.only("partial_rotary_factor", {1.0});
  config.rope_theta = rope["rope_theta"].number().value_or(reader.number("rope_theta", 10000.0));
  if (!scaled) return;
  config.rope_scaling = scaling_from(rope);
  if (rope[kOriginalContextKey].is_null()) config.rope_scaling->original_context = static_cast<double>(config.context);
  // transformers 5 would believe this one instead, and transformers 4 would not.
  reader.only(kOriginalContextKey, {config.rope_scaling->original_context});
}

Value::Map rope_parameters(const C& model) {
  Value::Map keys = model.rope_scaling ? scaling_value(*model.rope_scaling) : Value::Map();
  keys.push_back({"rope_type", model.rope_scaling ? "llama3" : "default"});
  return keys;
}

void read_llama_sizes(ConfigReader& reader, const Value& json, C& config) {
  const bool qwen = config.arch != Arch::llama;
  // To Qwen an absent key means 32, and only a null one means as many as the heads.
  const bool names_kv_heads = std::ranges::any_of(
      *json.as<Value::Map>(), [](const Value::Pair& pair) { return pair.key == "num_key_value_heads"; });
  config.hidden = reader.size("intermediate_size", qwen ? 22016 : 11008);
  config.norm_eps = reader.number("rms_norm_eps", 1e-6);
  config.kv_heads = reader.size("num_key_value_heads", qwen && !names_kv_heads ? 32 : config.heads);
  config.head_size = reader.size("head_dim", config.arch == Arch::qwen3 ? 128 : config.head_size);
  read_rope(reader, config);
}

Value::Map model_keys(const C& model) {
  const bool llama = model.is_llama_like();
  const std::string class_name = llama ? fmt::format("{}ForCausalLM", arch_title(model.arch)) : "GPT2LMHeadModel";
  Value::Map keys{{"architectures", Value::List{class_name}}, {"model_type", arch_name(model.arch)}};
  for (const SizeKey& size : kSizeKeys) keys.push_back({llama ? size.llama : size.gpt2, model.*size.member});
  keys.push_back({llama ? "intermediate_size" : "n_inner", model.hidden});
  keys.push_back({llama ? "rms_norm_eps" : "layer_norm_epsilon", model.norm_eps});
  if (llama) {
    keys.push_back({"num_key_value_heads", model.kv_heads});
    keys.push_back({"head_dim", model.head_size});
    keys.push_back({"rope_theta", model.rope_theta});
  }
  if (model.rope_scaling) keys.push_back({"rope_scaling", rope_parameters(model)});
  for (const Option& option : plain_options(model.arch)) keys.push_back({option.key, option.allowed.front()});
  keys.push_back({"tie_word_embeddings", model.tied});
  return keys;
}

// Other spellings of the same facts, which one version of transformers or another would believe instead.
Value::Map synonyms(const C& model, const Value& dtype) {
  Value::Map rope = rope_parameters(model);
  rope.push_back({"rope_theta", model.rope_theta});
  Value::Map keys{{"torch_dtype", dtype}, {"n_ctx", model.context}, {"rope_scaling", {}}, {"rope_parameters", rope}};
  for (const SizeKey& size : kSizeKeys) keys.push_back({size.llama, model.*size.member});
  return keys;
}

// The keys of a model that has no config.json yet. Its special tokens are those that its other files name.
Result<Value::Map> first_keys(const C& model, const SideFiles& files) {
  const Value generation = CKPT_TRY(side_json(files, "generation_config.json"));
  const Value names = CKPT_TRY(side_json(files, "tokenizer_config.json"));
  const Value tokenizer = CKPT_TRY(side_json(files, "tokenizer.json"));
  const auto token_id = [&](const std::string& token) -> Value {
    if (!generation.is_null()) return generation[token + "_id"];
    // GPT-2's own vocabulary ends a text with 50256, whatever it is padded to; bytes do so with 256.
    if (tokenizer.is_null()) return std::min<std::uint64_t>(model.vocab, 50257) - 1;
    Value name = names[token].as<Value::Map>() != nullptr ? names[token]["content"] : names[token];
    if (name.is_null() && names["tokenizer_class"].is_null()) name = "<|endoftext|>";
    return find_added_token(tokenizer, "content", name)["id"];
  };
  Value::Map keys = model_keys(model);
  for (const char* dropout : {"attn_pdrop", "embd_pdrop", "resid_pdrop"}) {
    if (model.arch == Arch::gpt2) keys.push_back({dropout, 0.0});
  }
  for (const std::string token : {"bos_token", "eos_token"}) keys.push_back({token + "_id", token_id(token)});
  return keys;
}

// For a tokenizer that has come from a model of another type, whose class went without saying.
Status name_tokenizer_class(const Value& config, SideFiles& files) {
  const Value given = CKPT_TRY(side_json(files, "tokenizer_config.json"));
  if (given.as<Value::Map>() == nullptr || !given["tokenizer_class"].is_null()) return {};
  Value::Map keys = tokenizer_config_for(config, CKPT_TRY(side_json(files, "tokenizer.json")));
  for (const Value::Pair& pair : *given.as<Value::Map>()) {
    if (!pair.value.is_null()) set(keys, key_text(pair.key), pair.value);
  }
  files["tokenizer_config.json"] = indented_json(keys);
  return {};
}

Status check_expressible(const C& model) {
  if (model.norm != C{.arch = model.arch}.norm) {
    return fail(Code::Unsupported, "transformers has no {} with {} norm. Convert to safetensors or torch instead.",
                arch_title(model.arch), kNormNames.at(static_cast<std::size_t>(model.norm)));
  }
  if (model.arch != Arch::llama || model.channels % model.heads == 0) return {};
  return fail(Code::Unsupported, "transformers has no Llama whose {} heads do not divide its {} channels.", model.heads,
              model.channels);
}

}  // namespace

Result<C> read_hf_config(std::string_view text) {
  const Value json = CKPT_TRY(parse_python_json(text, kHfConfigName));
  const std::optional<Arch> arch = find_arch(json["model_type"]);
  if (!arch) return not_implemented(kHfConfigName, "model_type", json["model_type"], kKnownArchs);
  ConfigReader reader(json, kHfConfigName);
  C config{.arch = *arch};
  const bool llama = config.is_llama_like();
  const bool qwen = llama && arch != Arch::llama;
  for (const Option& option : plain_options(config.arch)) reader.only(option.key, option.allowed);
  reader.only("quantization_config", {});
  if (!qwen) reader.only("sliding_window", {});  // Qwen states one even where it uses none
  reader.only("attention_chunk_size", {});
  for (const char* key : {"per_layer_config", "pruned_heads"}) reader.only(key, {Value::Map()});
  reader.only("is_causal", {true});
  for (const SizeKey& size : kSizeKeys) {
    const std::uint64_t usual = qwen ? size.qwen_default : size.llama_default;
    config.*size.member = reader.size(size.llama, llama ? usual : reader.size(size.gpt2, size.gpt2_default));
  }
  const auto is_full = [](const Value& type) { return type == "full_attention"; };
  if (const Value::List* types = items_of(json["layer_types"]);
      types != nullptr && !std::ranges::all_of(*types, is_full)) {
    reader.refuse(not_implemented(kHfConfigName, "layer_types", json["layer_types"], "; only full_attention is"));
  }
  config.kv_heads = config.heads;
  config.head_size = config.channels / std::max<std::uint64_t>(config.heads, 1);
  config.tied = reader.flag("tie_word_embeddings", !llama);
  if (llama) {
    read_llama_sizes(reader, json, config);
  } else {
    config.hidden = reader.size("n_inner", 4 * config.channels);
    config.norm_eps = reader.number("layer_norm_epsilon", 1e-5);
  }
  return reader.finish(config);
}

Result<SideFiles> hf_side_files(const C& model, DType dtype, SideFiles files) {
  CKPT_TRY(check_expressible(model));
  const Value original = CKPT_TRY(side_json(files, kHfConfigName));
  const bool fits = original["model_type"] == arch_name(model.arch);
  Value::Map config = fits ? *original.as<Value::Map>() : CKPT_TRY(first_keys(model, files));
  const Value dtype_name = std::string(foreign::torch_type(dtype).name);
  for (const Value::Pair& pair : synonyms(model, dtype_name)) {
    if (Value* present = find(config, key_text(pair.key))) *present = pair.value;
  }
  for (const Value::Pair& pair : model_keys(model)) set(config, key_text(pair.key), pair.value);
  set(config, "dtype", dtype_name);
  // A vocabulary that was cut may have lost them, and transformers builds no model whose padding is not a token.
  for (const char* token : {"bos_token_id", "eos_token_id", "pad_token_id"}) {
    if (lookup(config, token).count() >= model.vocab) set(config, token, {});
  }
  files[kHfConfigName] = indented_json(config);
  // Without this, transformers would choose a tokenizer's rules by the model's type.
  if (files.contains("tokenizer.json") && !files.contains("tokenizer_config.json")) {
    const Value tokenizer = fits ? CKPT_TRY(side_json(files, "tokenizer.json")) : Value();
    files["tokenizer_config.json"] = indented_json(tokenizer_config_for(original, tokenizer));
  } else if (files.contains("tokenizer.json") && !fits) {
    CKPT_TRY(name_tokenizer_class(config, files));
  }
  return files;
}

}  // namespace ckpt
