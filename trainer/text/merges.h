// Byte-pair encoding of one word: of all adjacent pairs, the leftmost of the lowest rank merges, until none can.
#pragma once

#include <array>
#include <cstdint>
#include <string>
#include <string_view>
#include <unordered_map>
#include <vector>

namespace ckpt {

inline constexpr std::int32_t kNoToken = -1;

struct Merges {
  struct Rule {
    std::uint32_t rank;
    std::int32_t merged;
  };

  [[nodiscard]] static std::uint64_t key(std::uint32_t left, std::uint32_t right) {
    return std::uint64_t{left} << 32 | right;
  }

  std::array<std::int32_t, 256> byte_tokens{};  // a byte without one is `unknown`, or else left out
  std::int32_t unknown = kNoToken;
  bool fuse_unknown = false;
  std::unordered_map<std::uint64_t, Rule> rules;
  std::unordered_map<std::string, std::int32_t> whole_words;  // these are not built by merging
};

// One thread's scratch memory, and its cache of short words.
class Merger {
 public:
  static constexpr std::size_t kMaxWordBytes = std::size_t{1} << 30;

  Merger(const Merges& merges, std::size_t text_bytes);

  // Appends the word's tokens, in time n log n.
  void encode(std::string_view word, std::vector<std::int32_t>& out);

 private:
  struct Symbol {
    std::int32_t token;  // kNoToken once it has merged into the one before
    std::int32_t previous, next;
  };
  struct alignas(64) Cached {
    std::uint8_t bytes = 0, count = 0;
    std::array<char, 26> word;
    std::array<std::int32_t, 9> tokens;
  };

  void merge(std::string_view word, std::vector<std::int32_t>& out);
  void spell(std::string_view word);
  [[nodiscard]] const Merges::Rule* rule_at(std::int32_t place) const;
  void offer(std::int32_t place);

  const Merges& merges_;
  std::vector<Cached> cache_;
  std::vector<Symbol> symbols_;
  std::vector<std::uint64_t> heap_;  // rank and place; an entry is stale if the pair there has another rank by now
};

}  // namespace ckpt
