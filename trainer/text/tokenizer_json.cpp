// Reading a tokenizer.json. Its `truncation` and `padding` shape batches and not tokens, and are passed over.
#include <algorithm>
#include <boost/locale/encoding_utf.hpp>

#include "format/base/json_value.h"
#include "format/base/value_access.h"
#include "format/file/digest.h"
#include "format/io/files.h"
#include "trainer/text/nfc.h"
#include "trainer/text/tokenizer.h"

namespace ckpt {
namespace {

constexpr std::string_view kGpt2Pattern =
    R"('s|'t|'re|'ve|'m|'ll|'d| ?\p{L}+| ?\p{N}+| ?[^\s\p{L}\p{N}]+|\s+(?!\S)|\s+)";
constexpr std::uint64_t kMaxUnusedNumbers = 1 << 16;
constexpr std::size_t kMaxSplits = 32;
constexpr std::size_t kMaxAddedBytes = 1024;  // a search for added tokens takes this many steps a byte at worst

Failure unimplemented(const std::string& what) {
  return fail(Code::Unsupported,
              "the tokenizer's {} is not implemented. Only byte-level BPE is; token shards from any tokenizer work.",
              what);
}

Failure malformed(const std::string& what) {
  return fail(Code::MalformedFile, "the tokenizer {}. Use another copy.", what);
}

std::string_view type_of(const Value& part) { return text_of(part["type"]).value_or("without a type"); }

std::span<const Value> items(const Value& value) {
  return value.as<Value::List>() != nullptr ? std::span(*value.as<Value::List>()) : std::span<const Value>();
}

// The steps of one stage, with every Sequence opened.
std::vector<const Value*> steps_of(const Value& part, std::string_view key) {
  if (part.is_null()) return {};
  if (type_of(part) != "Sequence" || part[key].as<Value::List>() == nullptr) return {&part};
  std::vector<const Value*> steps;
  for (const Value& inner : items(part[key])) std::ranges::copy(steps_of(inner, key), std::back_inserter(steps));
  return steps;
}

// A token's name has a character for each byte: the byte's own if that is visible, or else the next from U+0100 on.
std::optional<std::string> bytes_of_name(std::string_view name) {
  std::string bytes;
  for (const char32_t point : boost::locale::conv::utf_to_utf<char32_t>(name.data(), name.data() + name.size())) {
    if (point <= 0x20 || (point >= 0x7f && point <= 0xa0) || point == 0xad || point > 0x143) return std::nullopt;
    bytes += static_cast<char>(point < 0x100    ? point
                               : point <= 0x120 ? point - 0x100
                               : point <= 0x142 ? point - 0x121 + 0x7f
                                                : 0xad);
  }
  return bytes;
}

Result<Split> split_of(const Value& step) {
  const std::string_view type = type_of(step);
  Split split;
  if (type == "ByteLevel") {
    split.adds_space = step["add_prefix_space"] == true;
    if (step["use_regex"] != false) split.pattern = CKPT_TRY(Pattern::compile(kGpt2Pattern));
  } else if (type == "Digits") {
    split.pattern = CKPT_TRY(Pattern::compile(step["individual_digits"] == true ? "\\p{N}" : "\\p{N}+"));
  } else if (type == "Split") {
    const std::string_view behavior = text_of(step["behavior"]).value_or("none");
    const std::optional<std::string_view> regex = text_of(step["pattern"]["Regex"]);
    if (!regex) return unimplemented("Split at a String");
    split.keeps_gaps = behavior == "Isolated";
    if (!split.keeps_gaps && (behavior != "Removed" || step["invert"] != true)) {
      return unimplemented(say("Split with the behavior {}", behavior));
    }
    split.pattern = CKPT_TRY(Pattern::compile(*regex));
  } else {
    return unimplemented(say("pre-tokenizer {}", type));
  }
  return split;
}

class Parser {
 public:
  explicit Parser(const Value& root) : root_(root), model_(root["model"]) {}

  Result<Tokenizer> parse() && {
    CKPT_TRY(check_model());
    for (const Value* step : steps_of(root_["normalizer"], "normalizers")) {
      if (type_of(*step) != "NFC") return unimplemented(say("normalizer {}", type_of(*step)));
      result_.nfc = true;
    }
    CKPT_TRY(read_splits());
    for (const Value* step : steps_of(root_["decoder"], "decoders")) {
      if (type_of(*step) != "ByteLevel") return unimplemented(say("decoder {}", type_of(*step)));
    }
    CKPT_TRY(read_vocab());
    CKPT_TRY(read_merges());
    CKPT_TRY(read_added());
    for (const Value* step : steps_of(root_["post_processor"], "processors")) CKPT_TRY(read_prefix(*step));
    return std::move(result_);
  }

 private:
  [[nodiscard]] Status check_model() const {
    if (model_.as<Value::Map>() == nullptr) {
      return fail(Code::MalformedFile, "this JSON has no \"model\", so it is not a tokenizer.json.");
    }
    // Old files name no type.
    if (model_["type"].is_null() ? model_["merges"].is_null() : model_["type"] != "BPE") {
      return unimplemented(say("model {}", type_of(model_)));
    }
    for (const char* option : {"dropout", "continuing_subword_prefix", "end_of_word_suffix", "byte_fallback"}) {
      const Value& value = model_[option];
      if (!value.is_null() && value != "" && value != false && value.number() != 0.0) return unimplemented(option);
    }
    return {};
  }

  Status read_splits() {
    const std::vector<const Value*> steps = steps_of(root_["pre_tokenizer"], "pretokenizers");
    if (steps.size() > kMaxSplits) return unimplemented(say("sequence of {} pre-tokenizers", steps.size()));
    for (const Value* step : steps) result_.splits.push_back(CKPT_TRY(split_of(*step)));
    const auto bytes = std::ranges::find_if(steps, [](const Value* step) { return type_of(*step) == "ByteLevel"; });
    if (bytes == steps.end()) return unimplemented("BPE without the pre-tokenizer ByteLevel");
    if (*bytes != steps.back()) return unimplemented(say("pre-tokenizer {} after ByteLevel", type_of(*bytes[1])));
    return {};
  }

  [[nodiscard]] std::int32_t token_named(std::string_view name) const {
    const auto found = tokens_.find(name);
    return found != tokens_.end() ? found->second : kNoToken;
  }

  Result<std::int32_t> define(std::string_view name, const Value& number, std::string piece) {
    const std::uint64_t token = number.count().value_or(most_tokens_);
    if (token >= most_tokens_) return malformed(say("has no possible number for the token \"{}\"", name));
    if (token >= result_.pieces.size()) result_.pieces.resize(token + 1);
    if (!result_.pieces[token].empty()) return malformed(say("gives the number {} to two tokens", token));
    result_.pieces[token] = std::move(piece);
    return tokens_[name] = static_cast<std::int32_t>(token);
  }

  Status read_vocab() {
    const auto* vocab = model_["vocab"].as<Value::Map>();
    if (vocab == nullptr || vocab->empty()) return malformed("has no vocab");
    most_tokens_ = vocab->size() + items(root_["added_tokens"]).size() + kMaxUnusedNumbers;
    Merges& merges = result_.merges;
    merges.byte_tokens.fill(kNoToken);
    const bool whole_words = model_["ignore_merges"] == true;
    tokens_.reserve(vocab->size());
    for (const Value::Pair& entry : *vocab) {
      const std::string& name = *entry.key.as<std::string>();
      const std::optional<std::string> bytes = bytes_of_name(name);
      const std::int32_t token = CKPT_TRY(define(name, entry.value, bytes.value_or(name)));
      if (bytes && bytes->size() == 1) merges.byte_tokens[static_cast<unsigned char>(bytes->front())] = token;
      if (bytes && whole_words) merges.whole_words[*bytes] = token;
    }
    const std::optional<std::string_view> unknown = text_of(model_["unk_token"]);
    if (!unknown || std::ranges::count(merges.byte_tokens, kNoToken) == 0) return {};
    merges.unknown = token_named(*unknown);
    merges.fuse_unknown = model_["fuse_unk"] == true;
    if (merges.unknown == kNoToken) return malformed(say("lacks its unk_token \"{}\"", *unknown));
    return {};
  }

  Status read_merges() {
    if (model_["merges"].as<Value::List>() == nullptr) return malformed("has no list of merges");
    result_.merges.rules.reserve(items(model_["merges"]).size());
    std::uint32_t rank = 0;
    for (const Value& merge : items(model_["merges"])) {
      std::optional<std::string_view> left, right;
      if (const std::string_view line = text_of(merge).value_or(""); std::ranges::count(line, ' ') == 1) {
        left = line.substr(0, line.find(' '));
        right = line.substr(line.find(' ') + 1);
      } else if (items(merge).size() == 2) {
        left = text_of(items(merge)[0]);
        right = text_of(items(merge)[1]);
      }
      if (text_of(merge).value_or("").starts_with("#version")) continue;
      if (!left || !right) return malformed(say("has a merge, number {}, that is not two tokens", rank + 1));
      const std::array tokens{token_named(*left), token_named(*right), token_named(std::string(*left).append(*right))};
      if (std::ranges::count(tokens, kNoToken) != 0) {
        return malformed(say("merges \"{}\" and \"{}\", but its vocab lacks one or their result", *left, *right));
      }
      result_.merges.rules[Merges::key(tokens[0], tokens[1])] = {rank++, tokens[2]};
    }
    return {};
  }

  // `tokenizers` numbers them itself, whatever the file says, so a file that disagrees is ambiguous.
  Status read_added() {
    if (!root_["added_tokens"].is_null() && root_["added_tokens"].as<Value::List>() == nullptr) {
      return malformed("has added_tokens that are not a list");
    }
    for (const Value& entry : items(root_["added_tokens"])) {
      const std::string_view content = text_of(entry["content"]).value_or("");
      if (content.empty()) return malformed("has an added token without content");
      if (content.size() > kMaxAddedBytes) return unimplemented(say("added token of {} bytes", content.size()));
      std::int32_t token = token_named(content);
      if (token == kNoToken) token = CKPT_TRY(define(content, tokens_.size(), ""));
      if (entry["id"] != token) {
        return malformed(say("gives the added token \"{}\" another id than {}, its place", content, token));
      }
      const bool normalized = entry["normalized"] == true;
      std::string& piece = result_.pieces[token] = content;
      if (normalized && result_.nfc) piece = changed_by_nfc(content).value_or(piece);
      result_.added[normalized ? 1 : 0].add(
          {piece, token, entry["single_word"] == true, entry["lstrip"] == true, entry["rstrip"] == true});
    }
    return {};
  }

  // Each step wraps the text of the one before.
  Status read_prefix(const Value& step) {
    const std::string_view type = type_of(step);
    std::vector<Value> numbers;
    if (type == "RobertaProcessing") {
      numbers.push_back(item(step["cls"].as<Value::List>(), 1));
    } else if (type == "TemplateProcessing") {
      for (const Value& part : items(step["single"])) {
        const std::optional<std::string_view> name = text_of(part["SpecialToken"]["id"]);
        if (!name) break;
        const std::span<const Value> ids = items(step["special_tokens"][*name]["ids"]);
        if (ids.empty()) return malformed(say("has no number for \"{}\" in its template", *name));
        numbers.insert(numbers.end(), ids.begin(), ids.end());
        if (numbers.size() > kMaxAddedBytes) return unimplemented("template of so many tokens");
      }
    } else if (type != "ByteLevel") {
      return unimplemented(say("post-processor {}", type));
    }
    for (auto number = numbers.rbegin(); number != numbers.rend(); ++number) {
      const std::uint64_t token = number->count().value_or(most_tokens_);
      if (token >= result_.pieces.size()) return malformed("starts a text with a token that it lacks");
      result_.prefix.insert(result_.prefix.begin(), static_cast<std::int32_t>(token));
    }
    return {};
  }

  const Value& root_;
  const Value& model_;
  std::uint64_t most_tokens_ = 0;
  std::unordered_map<std::string_view, std::int32_t> tokens_;  // by name
  Tokenizer result_;
};

}  // namespace

Result<Tokenizer> parse_tokenizer_json(std::string_view json) {
  const Value root = CKPT_TRY(parse_json(json, "the tokenizer"));
  return Parser(root).parse();
}

Result<std::optional<Tokenizer>> recognise_gpt2(const std::vector<std::string>& pieces) {
  constexpr std::string_view kGpt2Digest = "fb506cc27f0152faba30cf1516ab6acd";
  Hasher hasher;
  for (const std::string& piece : pieces) hasher.add(digest_of(bytes_of(piece)));
  if (digest_text(hasher.digest()) != kGpt2Digest) return std::nullopt;

  Tokenizer gpt2{.pieces = pieces};
  gpt2.splits.push_back({CKPT_TRY(Pattern::compile(kGpt2Pattern))});
  const auto last = static_cast<std::int32_t>(pieces.size() - 1);
  gpt2.added[0].add({pieces.back(), last});
  std::unordered_map<std::string_view, std::int32_t> tokens;
  for (std::int32_t token = 0; token < last; ++token) tokens[pieces[token]] = token;
  for (const auto& [piece, token] : tokens) {
    if (piece.size() == 1) gpt2.merges.byte_tokens[static_cast<unsigned char>(piece.front())] = token;
    for (std::size_t cut = 1; cut < piece.size(); ++cut) {
      const auto left = tokens.find(piece.substr(0, cut));
      const auto right = tokens.find(piece.substr(cut));
      if (left == tokens.end() || right == tokens.end()) continue;
      gpt2.merges.rules[Merges::key(left->second, right->second)] = {static_cast<std::uint32_t>(token), token};
    }
  }
  return gpt2;
}

}  // namespace ckpt
