#include "trainer/text/tokenizer.h"

#include <algorithm>
#include <boost/locale/utf.hpp>
#include <deque>

#include "format/base/text.h"
#include "format/layout/checked.h"
#include "trainer/text/nfc.h"

namespace ckpt {
namespace {

namespace utf = boost::locale::utf;

Status check_utf8(std::string_view text) {
  for (const char *next = text.data(), *end = next + text.size(); next != end;) {
    const std::string_view before(text.data(), next);
    const utf::code_point point = utf::utf_traits<char>::decode(next, end);
    if (point != utf::illegal && point != utf::incomplete) continue;
    Failure failure = fail(Code::BadData, "the text is not UTF-8 at byte {} (0x{:02x}), in line {}. Save it as UTF-8.",
                           with_commas(before.size()), static_cast<unsigned char>(text[before.size()]),
                           with_commas(std::ranges::count(before, '\n') + 1));
    failure.value().offset = before.size();
    return failure;
  }
  return {};
}

// Both are empty at the text's edge.
std::string_view character_at(std::string_view text, std::size_t place) {
  return text.substr(place, place < text.size() ? 1 + utf::utf_traits<char>::trail_length(text[place]) : 0);
}
std::string_view character_before(std::string_view text, std::size_t place) {
  std::size_t start = place;
  while (start > 0 && utf::utf_traits<char>::is_trail(text[--start])) continue;
  return text.substr(start, place - start);
}

// Words are found in order on this thread, and merged in batches on all.
class Encoder {
 public:
  Encoder(const Tokenizer& tokenizer, std::size_t text_bytes, const Work& work, const TokenSink& take)
      : tokenizer_(tokenizer),
        text_bytes_(text_bytes),
        work_(work),
        take_(take),
        matcher_(text_bytes),
        mergers_(work.threads) {}

  Status encode(std::string_view text) {
    space_ = CKPT_TRY(Pattern::compile("\\s"));
    word_character_ = CKPT_TRY(Pattern::compile_pcre2(R"([\p{Alphabetic}\p{M}\p{Nd}\p{Pc}\p{Join_Control}])"));
    CKPT_TRY(cut(text, 0));
    return flush();
  }

 private:
  static constexpr std::size_t kTaskWords = 1 << 13;
  static constexpr std::size_t kBatchWords = 32 * kTaskWords;

  struct Word {
    std::string_view text;
    std::int32_t added = kNoToken;
  };

  [[nodiscard]] bool is(const std::optional<Pattern>& kind, std::string_view character) const {
    return !matcher_.find(*kind, character).value_or("").empty();
  }

  // At the added tokens of this level and the next.
  Status cut(std::string_view text, std::size_t level) {
    if (level == tokenizer_.added.size()) return split(text, 0);
    if (level == 1 && tokenizer_.nfc) {
      if (std::optional<std::string> normal = changed_by_nfc(text)) text = normalized_.emplace_back(std::move(*normal));
    }
    std::size_t done = 0;
    std::size_t spaces_end = 0;
    for (std::size_t place = 0; const AddedToken* added = tokenizer_.added[level].find(text, place);) {
      std::size_t start = std::exchange(place, place + added->content.size());
      if (added->single_word &&
          (is(word_character_, character_before(text, start)) || is(word_character_, character_at(text, place)))) {
        continue;
      }
      while (added->strips_left && start > done && is(space_, character_before(text, start))) {
        start -= character_before(text, start).size();
      }
      if (start > done) CKPT_TRY(cut(text.substr(done, start - done), level + 1));
      CKPT_TRY(add({.added = added->token}));
      spaces_end = std::max(spaces_end, place);
      while (added->strips_right && is(space_, character_at(text, spaces_end))) {
        spaces_end += character_at(text, spaces_end).size();
      }
      done = added->strips_right ? spaces_end : place;
    }
    return cut(text.substr(done), level + 1);
  }

  Status split(std::string_view text, std::size_t level) {
    if (text.empty()) return {};
    if (level == tokenizer_.splits.size()) return add({text});
    const Split& step = tokenizer_.splits[level];
    if (step.adds_space && !text.starts_with(' ')) text = spaced_.emplace_back(" ").append(text);
    if (!step.pattern) return split(text, level + 1);
    while (!text.empty()) {
      const std::string_view match = CKPT_TRY(matcher_.find(*step.pattern, text));
      const std::string_view gap(text.data(), match.data());
      if (step.keeps_gaps && !gap.empty()) CKPT_TRY(split(gap, level + 1));
      CKPT_TRY(split(match, level + 1));
      text.remove_prefix(gap.size() + match.size());
    }
    return {};
  }

  Status add(Word word) {
    if (word.text.size() > Merger::kMaxWordBytes) {
      return fail(Code::BadData, "the text has a word of {}, past the limit of {}.", human_bytes(word.text.size()),
                  human_bytes(Merger::kMaxWordBytes));
    }
    words_.push_back(word);
    return words_.size() == kBatchWords ? flush() : Status();
  }

  Status flush() {
    std::vector<std::vector<std::int32_t>> parts(units_in(words_.size(), kTaskWords));
    CKPT_TRY(parallel_for(parts.size(), work_, [&](std::uint64_t part, unsigned worker) {
      if (!mergers_[worker]) mergers_[worker] = std::make_unique<Merger>(tokenizer_.merges, text_bytes_);
      std::vector<std::int32_t> tokens;
      for (std::size_t index = part * kTaskWords; index < std::min(words_.size(), (part + 1) * kTaskWords); ++index) {
        if (words_[index].added != kNoToken) {
          tokens.push_back(words_[index].added);
        } else {
          mergers_[worker]->encode(words_[index].text, tokens);
        }
      }
      parts[part] = std::move(tokens);
      return Status();
    }));
    words_.clear();
    while (spaced_.size() > 1) spaced_.pop_front();
    while (normalized_.size() > 1) normalized_.pop_front();
    for (const std::vector<std::int32_t>& tokens : parts) CKPT_TRY(take_(tokens));
    return {};
  }

  const Tokenizer& tokenizer_;
  std::size_t text_bytes_;
  const Work& work_;
  const TokenSink& take_;
  Matcher matcher_;
  std::optional<Pattern> space_, word_character_;
  std::vector<std::unique_ptr<Merger>> mergers_;  // by worker
  std::vector<Word> words_;
  // Texts that were changed, which `words_` points into. The last of each may still be being split.
  std::deque<std::string> normalized_, spaced_;
};

}  // namespace

void AddedTokens::add(AddedToken added) {
  std::uint32_t node = 0;
  for (const unsigned char byte : added.content) {
    node = edges_.try_emplace(Merges::key(node, byte), ends_.size()).first->second;
    if (node == ends_.size()) ends_.push_back(-1);
  }
  ends_[node] = static_cast<std::int32_t>(all_.size());
  first_bytes_.set(static_cast<unsigned char>(added.content.front()));
  all_.push_back(std::move(added));
}

const AddedToken* AddedTokens::find(std::string_view text, std::size_t& place) const {
  for (; !all_.empty() && place < text.size(); ++place) {
    if (!first_bytes_[static_cast<unsigned char>(text[place])]) continue;
    const AddedToken* longest = nullptr;
    std::uint32_t node = 0;
    for (const unsigned char byte : text.substr(place)) {
      const auto edge = edges_.find(Merges::key(node, byte));
      if (edge == edges_.end()) break;
      node = edge->second;
      if (ends_[node] >= 0) longest = &all_[ends_[node]];
    }
    if (longest != nullptr) return longest;
  }
  return nullptr;
}

std::optional<std::int32_t> Tokenizer::added_token(std::string_view content) const {
  const std::optional<std::string> normal = nfc && is_utf8(content) ? changed_by_nfc(content) : std::nullopt;
  for (const AddedTokens& level : added) {
    const auto found = std::ranges::find(level.all(), content, &AddedToken::content);
    if (found != level.all().end()) return found->token;
    if (normal) content = *normal;
  }
  return std::nullopt;
}

Status encode_text(const Tokenizer& tokenizer, std::string_view text, const Work& work, const TokenSink& take) {
  CKPT_TRY(check_utf8(text));
  return Encoder(tokenizer, text.size(), work, take).encode(text);
}

}  // namespace ckpt
