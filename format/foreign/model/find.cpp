#include "format/foreign/model/find.h"

#include <algorithm>

#include "format/file/limits.h"
#include "format/foreign/core/json_value.h"
#include "format/foreign/core/limits.h"
#include "format/foreign/core/values.h"
#include "format/foreign/torch/types.h"
#include "format/io/files.h"
#include "format/layout/checked.h"
#include "format/layout/floats.h"

namespace ckpt::foreign {
namespace {

// In the order of LlmcSizes.
using SizeKeys = std::array<const char*, 5>;
constexpr SizeKeys kOwnKeys{"context", "vocab", "layers", "heads", "channels"};
constexpr SizeKeys kHfKeys{"n_positions", "vocab_size", "n_layer", "n_head", "n_embd"};

constexpr std::uint64_t kVocabularyMultiple = 128;  // llm.c's kernels need it

std::optional<LlmcSizes> sizes_in(const Value& map, const SizeKeys& keys) {
  Value::Map renamed;
  for (const char* key : keys) renamed.push_back({kLlmcSizeKeys.at(renamed.size()), map[key]});
  const std::uint64_t vocab = map[keys[1]].count().value_or(0);
  renamed.push_back({kLlmcSizeKeys.back(), units_in(vocab, kVocabularyMultiple) * kVocabularyMultiple});
  return LlmcSizes::from(renamed);
}

// What a config.json must say, if it says anything, for its model to be the plain GPT-2.
Value::Map plain_options() {
  return {{"activation_function", "gelu_new"},        {"layer_norm_epsilon", 1e-5},   {"scale_attn_weights", true},
          {"scale_attn_by_inverse_layer_idx", false}, {"add_cross_attention", false}, {"tie_word_embeddings", true}};
}

Result<std::optional<LlmcSizes>> hf_sizes(const Source& source) {
  const std::optional<std::size_t> index = source.catalog().find("config.json");
  if (!index || source.catalog().field(*index).bytes > kMaxIndexBytes) return std::nullopt;
  std::string text(source.catalog().field(*index).bytes, '\0');
  CKPT_TRY(read_range(source, *index, 0, writable_bytes_of(text)));
  const Value config = CKPT_TRY(parse_python_json(text, "config.json"));
  if (config["model_type"] != "gpt2") return std::nullopt;
  for (const auto& [key, plain] : plain_options()) {
    const Value& given = config[key_text(key)];
    if (given.is_null() || given == plain || given == "gelu_pytorch_tanh" || given == "gelu_fast") continue;
    return fail(Code::Unsupported, "this GPT-2 has {} {}, and only {} is implemented.", key_text(key),
                compact_json(given), compact_json(plain));
  }
  return sizes_in(config, kHfKeys);
}

class Locator {
 public:
  Locator(const Catalog& catalog, Convention convention) : catalog_(catalog), convention_(convention) {}

  // `layer` is ignored unless the tensor is stacked.
  [[nodiscard]] Result<Gpt2Parameter> locate(const LlmcTensor& tensor, std::uint64_t layer, std::uint64_t vocab) const {
    Gpt2Parameter parameter{dotted(tensor.stacked ? fmt::format("h.{}", layer) : "", tensor.parameter),
                            Shape(tensor.shape.begin() + (tensor.stacked ? 1 : 0), tensor.shape.end())};
    if (tensor.name == "wte") parameter.shape.front() = vocab;
    if (convention_ == Convention::llmc) {
      parameter.storage = parameter.values = CKPT_TRY(find(tensor.name, tensor.shape));
      const std::string master = dotted(tensor.name, kLlmcMasterSlot);
      if (catalog_.find(master)) parameter.values = CKPT_TRY(find(master, tensor.shape));
      if (tensor.stacked) parameter.first_element = layer * Size::product(parameter.shape).saturated();
      return parameter;
    }
    parameter.transposed = convention_ == Convention::hf && parameter.is_conv1d();
    Shape stored = parameter.shape;
    if (parameter.transposed) std::ranges::reverse(stored);
    const std::string inner = dotted("transformer", parameter.name);
    parameter.storage = parameter.values = CKPT_TRY(find(catalog_.find(inner) ? inner : parameter.name, stored));
    return parameter;
  }

 private:
  [[nodiscard]] Result<std::size_t> find(const std::string& name, const Shape& shape) const {
    const std::optional<std::size_t> index = catalog_.find(name);
    if (!index) return about(name, fail(Code::PlanMismatch, "the model lacks {}.", name));
    const Storage& storage = catalog_.plan()[*index];
    if (storage.shape == shape && converts_to_f32(storage.dtype)) return *index;
    return about(name, fail(Code::PlanMismatch, "{} is {} {}, but this model needs floats of shape {}.", name,
                            dtype_name(storage.dtype), shape_text(storage.shape), shape_text(shape)));
  }

  const Catalog& catalog_;
  Convention convention_;
};

Result<FoundGpt2> find_in(const Source& source) {
  const Value& metadata = source.catalog().manifest().metadata;
  const Convention convention = declared_convention(source.catalog().manifest()).value_or(Convention::hf);
  const std::optional<LlmcSizes> sizes = convention == Convention::own    ? sizes_in(metadata["model"], kOwnKeys)
                                         : convention == Convention::llmc ? LlmcSizes::from(metadata)
                                                                          : CKPT_TRY(hf_sizes(source));
  if (!sizes) {
    return fail(Code::Unsupported,
                "this is not a GPT-2 of `ckpt train`, of llm.c, or in a Hugging Face folder with its config.json.");
  }
  if (sizes->layers > kMaxStorages / 16 || sizes->padded_vocab < sizes->vocab) {
    return fail(Code::MalformedFile, "the model's sizes are impossible.");
  }
  FoundGpt2 found{convention, *sizes, {}};
  const Locator locator(source.catalog(), convention);
  const std::vector<LlmcTensor> tensors = llmc_tensors(*sizes);
  const auto add = [&](std::span<const LlmcTensor> some, std::uint64_t layer) -> Status {
    for (const LlmcTensor& tensor : some)
      found.parameters.push_back(CKPT_TRY(locator.locate(tensor, layer, sizes->vocab)));
    return {};
  };
  const std::span<const LlmcTensor> all = tensors;
  CKPT_TRY(add(all.first(2), 0));
  for (std::uint64_t layer = 0; layer < sizes->layers; ++layer) CKPT_TRY(add(all.subspan(2, all.size() - 4), layer));
  CKPT_TRY(add(all.last(2), 0));
  return found;
}

}  // namespace

std::optional<Convention> declared_convention(const Manifest& manifest) {
  if (manifest.metadata["model"]["arch"] == "gpt2") return Convention::own;
  if (manifest.metadata[kLlmcSizeKeys.back()].count()) return Convention::llmc;
  return std::nullopt;
}

Result<FoundGpt2> find_gpt2(const Source& source) { return at(source.path(), find_in(source)); }

Value own_gpt2_metadata(const LlmcSizes& sizes) {
  return Value::Map{{"arch", "gpt2"},           {"layers", sizes.layers},
                    {"heads", sizes.heads},     {"channels", sizes.channels},
                    {"context", sizes.context}, {"vocab", sizes.vocab}};
}

std::string hf_gpt2_config(const LlmcSizes& sizes, DType dtype) {
  // GPT-2's own vocabulary ends a text with 50256, whatever it is padded to; bytes do so with 256.
  const std::uint64_t end_of_text = std::min<std::uint64_t>(sizes.vocab, 50257) - (sizes.vocab > 0 ? 1 : 0);
  Value::Map config{{"architectures", Value::List{"GPT2LMHeadModel"}}, {"model_type", "gpt2"}};
  for (std::size_t index = 0; index < kHfKeys.size(); ++index) {
    config.push_back({kHfKeys.at(index), sizes.words().at(index)});
  }
  std::ranges::move(plain_options(), std::back_inserter(config));
  for (const char* dropout : {"attn_pdrop", "embd_pdrop", "resid_pdrop"}) config.push_back({dropout, 0.0});
  for (const char* token : {"bos_token_id", "eos_token_id"}) config.push_back({token, end_of_text});
  config.push_back({"dtype", std::string(torch_type(dtype).name)});
  return indented_json(config);
}

}  // namespace ckpt::foreign
