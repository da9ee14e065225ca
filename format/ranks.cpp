#include "format/ranks.h"

#include <cstring>
#include <functional>

#include "format/io/files.h"

namespace ckpt {
namespace {

// Sends `mine` to each rank that talks(from, to) says, its size first.
std::vector<std::string> pass(Ranks& ranks, std::string mine, const std::function<bool(unsigned, unsigned)>& talks) {
  const unsigned me = ranks.rank();
  const auto exchange = [&](const auto& memory_of) {
    std::vector<Ranks::Message> sends;
    std::vector<Ranks::Message> receives;
    for (unsigned peer = 0; peer < ranks.size(); ++peer) {
      if (peer != me && talks(me, peer)) sends.push_back({peer, memory_of(me)});
      if (peer != me && talks(peer, me)) receives.push_back({peer, memory_of(peer)});
    }
    ranks.exchange(sends, receives);
  };
  std::vector<std::uint64_t> sizes(ranks.size());
  std::vector<std::string> all(ranks.size());
  sizes[me] = mine.size();
  all[me] = std::move(mine);
  exchange([&](unsigned rank) { return std::as_writable_bytes(std::span(&sizes[rank], 1)); });
  exchange([&](unsigned rank) {
    all[rank].resize(sizes[rank]);
    return writable_bytes_of(all[rank]);
  });
  return all;
}

}  // namespace

std::vector<std::string> gather(Ranks& ranks, std::string mine) {
  return pass(ranks, std::move(mine), [](unsigned, unsigned) { return true; });
}

std::vector<std::string> gather_at_leader(Ranks& ranks, std::string mine) {
  return pass(ranks, std::move(mine), [](unsigned, unsigned to) { return to == 0; });
}

std::string announce(Ranks& ranks, std::string mine) {
  return pass(ranks, std::move(mine), [](unsigned from, unsigned) { return from == 0; }).front();
}

Status agree(Ranks& ranks, const Status& mine) {
  if (ranks.size() == 1) return mine;
  std::string letter;
  if (!mine) letter = static_cast<char>(mine.error().code) + mine.error().path + '\0' + mine.error().message;
  const std::vector<std::string> letters = gather(ranks, std::move(letter));
  for (unsigned rank = 0; rank < letters.size(); ++rank) {
    const std::string& theirs = letters[rank];
    if (theirs.empty()) continue;
    const std::size_t end = theirs.find('\0', 1);
    return Failure(Error{.code = static_cast<Code>(theirs.front()),
                         .message = (rank != 0 ? say("on rank {}, ", rank) : "") + theirs.substr(end + 1),
                         .path = theirs.substr(1, end - 1)});
  }
  return {};
}

void pool(Ranks& ranks, std::span<double> numbers) {
  if (ranks.size() == 1) return;
  struct Known {
    std::size_t index;
    double number;
  };
  std::vector<Known> known;
  for (std::size_t index = 0; index < numbers.size(); ++index) {
    if (numbers[index] != 0) known.push_back({index, numbers[index]});
  }
  const std::string mine(reinterpret_cast<const char*>(known.data()), known.size() * sizeof(Known));
  for (const std::string& theirs : gather(ranks, mine)) {
    for (std::size_t at = 0; at < theirs.size(); at += sizeof(Known)) {
      Known one{};
      std::memcpy(&one, theirs.data() + at, sizeof one);
      numbers[one.index] = one.number;
    }
  }
}

}  // namespace ckpt
