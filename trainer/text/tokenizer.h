// Byte-level BPE, with the tokens that Hugging Face's `tokenizers` gives. A text is cut at its added tokens, the parts
// between them are normalized and split into words, and each word is merged on its own.
#pragma once

#include <bitset>
#include <functional>
#include <optional>
#include <span>

#include "format/base/parallel.h"
#include "trainer/text/merges.h"
#include "trainer/text/pattern.h"

namespace ckpt {

using TokenSink = std::function<Status(std::span<const std::int32_t>)>;

struct AddedToken {
  std::string content;  // never empty
  std::int32_t token = kNoToken;
  bool single_word = false;
  bool strips_left = false, strips_right = false;  // whether it swallows the white space there
};

class AddedTokens {
 public:
  void add(AddedToken added);
  [[nodiscard]] const std::vector<AddedToken>& all() const { return all_; }

  // The longest of those that start first at or after `place`, which is moved there. Null if there is none.
  [[nodiscard]] const AddedToken* find(std::string_view text, std::size_t& place) const;

 private:
  std::vector<AddedToken> all_;
  std::bitset<256> first_bytes_;
  std::unordered_map<std::uint64_t, std::uint32_t> edges_;  // a trie: from a node and a byte to a node
  std::vector<std::int32_t> ends_{-1};                      // by node: the place in `all_` of what ends there
};

struct Split {
  std::optional<Pattern> pattern;  // without one, the text stays whole
  bool keeps_gaps = true;          // whether what lies between the matches is words too
  bool adds_space = false;         // before a text that does not start with one
};

struct Tokenizer {
  std::vector<std::string> pieces;   // each token's bytes; empty where a number is unused
  std::array<AddedTokens, 2> added;  // the second are sought only between the first
  bool nfc = false;                  // for what lies between the first, and the content of the second
  std::vector<Split> splits;         // each splits the words of the one before
  Merges merges;
  std::vector<std::int32_t> prefix;  // what the post-processor puts before a text

  [[nodiscard]] std::optional<std::int32_t> added_token(std::string_view content) const;
};

// What is not implemented is Unsupported, by its name.
[[nodiscard]] Result<Tokenizer> parse_tokenizer_json(std::string_view json);

// GPT-2's tokenizer if these are exactly its pieces, whose order implies its merges.
[[nodiscard]] Result<std::optional<Tokenizer>> recognise_gpt2(const std::vector<std::string>& pieces);

// Hands the text's tokens to `take` in order, without the prefix. BadData, with the place, unless the text is UTF-8.
[[nodiscard]] Status encode_text(const Tokenizer& tokenizer, std::string_view text, const Work& work,
                                 const TokenSink& take);

}  // namespace ckpt
