#include "trainer/text/merges.h"

#include <algorithm>
#include <bit>
#include <functional>

namespace ckpt {

Merger::Merger(const Merges& merges, std::size_t text_bytes)
    : merges_(merges), cache_(std::bit_ceil(std::min<std::size_t>(text_bytes / 16, 1 << 17))) {}

void Merger::encode(std::string_view word, std::vector<std::int32_t>& out) {
  Cached& slot = cache_[std::hash<std::string_view>()(word) & (cache_.size() - 1)];
  if (word == std::string_view(slot.word.data(), slot.bytes)) {
    out.insert(out.end(), slot.tokens.begin(), slot.tokens.begin() + slot.count);
    return;
  }
  const std::size_t first = out.size();
  merge(word, out);
  if (word.size() > slot.word.size() || out.size() - first > slot.tokens.size()) return;
  slot.bytes = word.copy(slot.word.data(), word.size());
  slot.count = out.size() - first;
  std::copy(out.begin() + first, out.end(), slot.tokens.begin());
}

void Merger::spell(std::string_view word) {
  symbols_.clear();
  bool after_unknown = false;
  for (const unsigned char byte : word) {
    std::int32_t token = merges_.byte_tokens[byte];
    const bool unknown = token == kNoToken;
    if (unknown && !(after_unknown && merges_.fuse_unknown)) token = merges_.unknown;
    after_unknown = unknown;
    const auto place = static_cast<std::int32_t>(symbols_.size());
    if (token != kNoToken) symbols_.push_back({token, place - 1, place + 1});
  }
  if (!symbols_.empty()) symbols_.back().next = -1;
}

const Merges::Rule* Merger::rule_at(std::int32_t place) const {
  if (place < 0 || symbols_[place].next < 0) return nullptr;
  const auto found = merges_.rules.find(Merges::key(symbols_[place].token, symbols_[symbols_[place].next].token));
  return found != merges_.rules.end() ? &found->second : nullptr;
}

void Merger::offer(std::int32_t place) {
  const Merges::Rule* rule = rule_at(place);
  if (rule == nullptr) return;
  heap_.push_back(Merges::key(rule->rank, place));
  std::ranges::push_heap(heap_, std::greater());
}

void Merger::merge(std::string_view word, std::vector<std::int32_t>& out) {
  if (!merges_.whole_words.empty()) {
    const auto whole = merges_.whole_words.find(std::string(word));
    if (whole != merges_.whole_words.end()) return out.push_back(whole->second);
  }
  spell(word);
  for (std::size_t place = 0; place < symbols_.size(); ++place) offer(static_cast<std::int32_t>(place));
  while (!heap_.empty()) {
    std::ranges::pop_heap(heap_, std::greater());
    const std::uint64_t entry = heap_.back();
    heap_.pop_back();
    const auto place = static_cast<std::int32_t>(entry);
    const Merges::Rule* rule = rule_at(place);
    if (rule == nullptr || rule->rank != entry >> 32) continue;
    Symbol& left = symbols_[place];
    Symbol& right = symbols_[left.next];
    left = {rule->merged, left.previous, right.next};
    right.token = kNoToken;
    if (left.next >= 0) symbols_[left.next].previous = place;
    offer(left.previous);
    offer(place);
  }
  for (const Symbol& symbol : symbols_) {
    if (symbol.token != kNoToken) out.push_back(symbol.token);
  }
}

}  // namespace ckpt
