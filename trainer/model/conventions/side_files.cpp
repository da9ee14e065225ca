#include "trainer/model/conventions/side_files.h"

#include <algorithm>
#include <unordered_set>

#include "format/base/json_value.h"
#include "format/base/value_access.h"

namespace ckpt {
namespace {

// How a text is cut into words before the merges.
enum class Words : std::uint8_t { gpt2, single_digits, llama3, qwen2 };

// By llama.cpp's name for it. Files from before there were names have GPT-2's.
std::optional<Words> words_of(const Value& name) {
  const auto among = [&](const Value::List& names) { return std::ranges::count(names, name) != 0; };
  if (among({Value(), "default", "gpt-2", "phi-2"})) return Words::gpt2;
  if (among({"smollm", "starcoder", "refact", "codeshell"})) return Words::single_digits;
  if (among({"llama-bpe", "llama3", "llama-v3"})) return Words::llama3;
  if (name == "qwen2") return Words::qwen2;
  return std::nullopt;
}

Value byte_level(bool with_gpt2_words) {
  return Value::Map{
      {"type", "ByteLevel"}, {"add_prefix_space", false}, {"trim_offsets", true}, {"use_regex", with_gpt2_words}};
}

Value pre_tokenizer(Words words) {
  if (words == Words::gpt2) return byte_level(true);
  const std::string regex = fmt::format("{}|{}|{}", R"((?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+)",
                                        words == Words::llama3 ? R"(\p{N}{1,3})" : R"(\p{N})",
                                        R"( ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+)");
  const Value digits = Value::Map{{"type", "Digits"}, {"individual_digits", true}};
  const Value split = Value::Map{
      {"type", "Split"}, {"pattern", Value::Map{{"Regex", regex}}}, {"behavior", "Isolated"}, {"invert", false}};
  const Value::List steps =
      words == Words::single_digits ? Value::List{digits, byte_level(true)} : Value::List{split, byte_level(false)};
  return Value::Map{{"type", "Sequence"}, {"pretokenizers", steps}};
}

Value::Map plain_tokenizer_config() {
  return {{"tokenizer_class", "PreTrainedTokenizerFast"}, {"clean_up_tokenization_spaces", false}};
}

// Of transformers' tokenizer class for the type, by role.
std::vector<std::pair<const char*, const char*>> usual_special_tokens(const Value& model_type) {
  constexpr const char* kEnd = "<|endoftext|>";
  if (model_type == "gpt2") return {{"bos_token", kEnd}, {"eos_token", kEnd}, {"unk_token", kEnd}};
  if (model_type == "qwen2" || model_type == "qwen3")
    return {{"eos_token", kEnd}, {"unk_token", kEnd}, {"pad_token", kEnd}};
  return {{"bos_token", "<s>"}, {"eos_token", "</s>"}, {"unk_token", "<unk>"}};
}

// The vocabulary in a GGUF file's metadata, as the files of Hugging Face's libraries.
class GgufVocabulary {
 public:
  explicit GgufVocabulary(const Value& metadata) : metadata_(metadata), tokens_(items_of(get("tokens"))) {}

  [[nodiscard]] Result<SideFiles> files() const {
    SideFiles made;
    if (const Value::Map ids = generation_config(); !ids.empty()) made["generation_config.json"] = indented_json(ids);
    const std::optional<Words> words = words_of(get("pre"));
    if (get("model") != "gpt2" || !words || tokens_ == nullptr || items_of(get("merges")) == nullptr) return made;
    made["tokenizer.json"] = CKPT_TRY(tokenizer(*words));
    made["tokenizer_config.json"] = indented_json(tokenizer_config());
    if (const auto chat = text_of(metadata_["tokenizer.chat_template"])) made["chat_template.jinja"] = *chat;
    return made;
  }

 private:
  [[nodiscard]] const Value& get(const std::string& key) const { return metadata_["tokenizer.ggml." + key]; }

  // Null if there is no such special token. Some files say so by an id past the vocabulary.
  [[nodiscard]] Value id_of(const std::string& role) const {
    const Value& id = get(role + "_token_id");
    return id.count() && (tokens_ == nullptr || id.count() < tokens_->size()) ? id : Value();
  }
  [[nodiscard]] Value text_for(const std::string& role) const {
    return id_of(role).is_null() ? Value() : item(tokens_, id_of(role).count().value_or(0));
  }

  [[nodiscard]] Value::Map generation_config() const {
    Value::List ends;
    for (const char* role : {"eos", "eot", "eom"}) {
      if (const Value id = id_of(role); !id.is_null() && std::ranges::count(ends, id) == 0) ends.push_back(id);
    }
    Value::Map config{{"bos_token_id", id_of("bos")},
                      {"eos_token_id", ends.size() > 1 ? Value(ends) : item(&ends, 0)},
                      {"pad_token_id", id_of("padding")}};
    std::erase_if(config, [](const Value::Pair& pair) { return pair.value.is_null(); });
    return config;
  }

  [[nodiscard]] Value::Map tokenizer_config() const {
    Value::Map config = plain_tokenizer_config();
    for (const auto& [key, role] :
         {std::pair("bos_token", "bos"), {"eos_token", "eos"}, {"unk_token", "unknown"}, {"pad_token", "padding"}}) {
      if (Value text = text_for(role); !text.is_null()) config.push_back({key, std::move(text)});
    }
    return config;
  }

  // Where a model has more rows than its tokenizer has tokens, as Qwen does, llama.cpp names the rest [PADn]. Their
  // type is "unused", but in some files "user-defined", which would have them matched in a text.
  [[nodiscard]] std::size_t count_without_padding() const {
    std::size_t count = tokens_->size();
    while (count > 0 && text_of((*tokens_)[count - 1]) == fmt::format("[PAD{}]", count - 1)) --count;
    return count;
  }

  // The tokens that are matched whole, before the text is cut into words.
  [[nodiscard]] Value::List added_tokens() const {
    constexpr int kUnknown = 2, kControl = 3, kUserDefined = 4;
    const Value::List* types = items_of(get("token_type"));
    const std::array ends{id_of("bos").count(), id_of("eos").count()};
    Value::List added;
    for (std::size_t id = 0, count = count_without_padding(); id < count; ++id) {
      const std::uint64_t type = item(types, id).count().value_or(std::ranges::count(ends, id) != 0 ? kControl : 0);
      if (type != kUnknown && type != kControl && type != kUserDefined) continue;
      added.emplace_back(Value::Map{{"id", id},
                                    {"content", (*tokens_)[id]},
                                    {"single_word", false},
                                    {"lstrip", false},
                                    {"rstrip", false},
                                    {"normalized", false},
                                    {"special", type != kUserDefined}});
    }
    return added;
  }

  [[nodiscard]] Value post_processor(Words words) const {
    Value::Map specials;
    const auto around = [&](const char* sequence, Value::List& pieces) {
      const auto add = [&](const std::string& role, bool by_default) {
        const Value& wanted = get("add_" + role + "_token");
        const Value text = text_for(role);
        if (text.is_null() || !(wanted.is_null() ? by_default : wanted == true)) return;
        pieces.emplace_back(Value::Map{{"SpecialToken", Value::Map{{"id", text}, {"type_id", 0}}}});
        set(specials, key_text(text),
            Value::Map{{"id", text}, {"ids", Value::List{id_of(role)}}, {"tokens", Value::List{text}}});
      };
      add("bos", words == Words::llama3);
      pieces.emplace_back(Value::Map{{"Sequence", Value::Map{{"id", sequence}, {"type_id", 0}}}});
      add("eos", false);
    };
    Value::List single;
    around("A", single);
    if (specials.empty()) return {};
    Value::List pair = single;
    around("B", pair);
    return Value::Map{{"type", "TemplateProcessing"}, {"single", single}, {"pair", pair}, {"special_tokens", specials}};
  }

  // The vocabulary is written as text, since an ordered JSON object takes quadratic time to fill.
  [[nodiscard]] Result<std::string> tokenizer(Words words) const {
    std::string vocab;
    std::unordered_set<std::string_view> seen;
    for (std::size_t id = 0, count = count_without_padding(); id < count; ++id) {
      const std::optional<std::string_view> text = text_of((*tokens_)[id]);
      if (!text || !seen.insert(*text).second) {
        return fail(Code::MalformedFile, "token {} of tokenizer.ggml.tokens is not UTF-8, or occurs twice.", id);
      }
      vocab += fmt::format("{}{}:{}", id == 0 ? "" : ",", encode_string(*text), id);
    }
    if (!std::ranges::all_of(*items_of(get("merges")), [](const Value& merge) { return text_of(merge).has_value(); })) {
      return fail(Code::MalformedFile, "tokenizer.ggml.merges holds something other than UTF-8 text.");
    }
    return fmt::format(R"({{"version":"1.0","added_tokens":{},"normalizer":{},"pre_tokenizer":{},"post_processor":{},)"
                       R"("decoder":{},"model":{{"type":"BPE","ignore_merges":{},"vocab":{{{}}},"merges":{}}}}})",
                       compact_json(added_tokens()), words == Words::qwen2 ? R"({"type":"NFC"})" : "null",
                       compact_json(pre_tokenizer(words)), compact_json(post_processor(words)),
                       compact_json(byte_level(true)), words == Words::llama3, vocab, compact_json(get("merges")));
  }

  const Value& metadata_;
  const Value::List* tokens_;
};

}  // namespace

Result<SideFiles> read_side_files(const Source& source) {
  SideFiles files = CKPT_TRY(at(source.path(), GgufVocabulary(source.catalog().manifest().metadata).files()));
  std::vector names{"chat_template.jinja", "config.json",    "generation_config.json", "special_tokens_map.json",
                    "tokenizer.bin",       "tokenizer.json", "tokenizer_config.json"};
  // The older forms of a tokenizer, for transformers to find in an export.
  if (!source.catalog().find("tokenizer.json")) {
    names.insert(names.end(), {"added_tokens.json", "merges.txt", "tokenizer.model", "vocab.json"});
  }
  for (const char* name : names) {
    if (std::optional<std::string> text = CKPT_TRY(read_side_file(source, name))) files[name] = std::move(*text);
  }
  return files;
}

Result<Value> side_json(const SideFiles& files, const char* name) {
  const auto file = files.find(name);
  return file != files.end() ? parse_python_json(file->second, name) : Value();
}

const Value& find_added_token(const Value& tokenizer, const char* key, const Value& wanted) {
  const Value::List* added = items_of(tokenizer["added_tokens"]);
  std::size_t index = 0;
  while (!item(added, index).is_null() && item(added, index)[key] != wanted) ++index;
  return item(added, index);
}

Value::Map tokenizer_config_for(const Value& config, const Value& tokenizer) {
  const auto added_token = [&](const char* key, const Value& wanted) {
    return find_added_token(tokenizer, key, wanted)["content"];
  };
  Value::Map keys = plain_tokenizer_config();
  for (const auto& [role, usual] : usual_special_tokens(config["model_type"])) {
    Value text = tokenizer["model"]["vocab"][usual].is_null() ? added_token("content", usual) : Value(usual);
    const Value& id = config[std::string(role) + "_id"];
    if (text.is_null()) text = added_token("id", items_of(id) != nullptr ? item(items_of(id), 0) : id);
    if (!text.is_null()) keys.push_back({role, std::move(text)});
  }
  return keys;
}

}  // namespace ckpt
