#include "format/run/ranks.h"

#include <unistd.h>

#include <algorithm>
#include <array>
#include <bit>

#include "format/io/files.h"

namespace ckpt {
namespace {

using Peer = std::optional<unsigned>;

// Sends `mine` to one rank, and returns what another sends. The size goes first.
Result<std::string> pass(Ranks& ranks, std::span<std::byte> mine, Peer to, Peer from) {
  const auto swap = [&](std::span<std::byte> out, std::span<std::byte> in) {
    const Ranks::Message send{to.value_or(0), out};
    const Ranks::Message receive{from.value_or(0), in};
    return ranks.exchange({&send, to && !out.empty() ? 1U : 0U}, {&receive, from && !in.empty() ? 1U : 0U});
  };
  std::uint64_t our_size = mine.size();
  std::uint64_t their_size = 0;
  CKPT_TRY(swap(std::as_writable_bytes(std::span(&our_size, 1)), std::as_writable_bytes(std::span(&their_size, 1))));
  std::string theirs(their_size, '\0');
  CKPT_TRY(swap(mine, writable_bytes_of(theirs)));
  return theirs;
}

// In the binomial tree, how far below this rank its parent is. Its children lie at each smaller power of two above it.
unsigned reach_in_tree(const Ranks& ranks) {
  return ranks.leads() ? std::bit_ceil(ranks.size()) : 1U << std::countr_zero(ranks.rank());
}

}  // namespace

Ranks& Ranks::alone() {
  static Ranks one;
  return one;
}

Status Ranks::exchange(std::span<const Message> sends, std::span<const Message> receives) {
  if (connected_ && !(sends.empty() && receives.empty())) connected_ = transfer(sends, receives);
  return connected_;
}

void pack_text(std::string& message, std::string_view text) {
  pack(message, text.size());
  message += text;
}

std::string_view unpack_text(std::string_view& message) {
  const auto size = unpack<std::size_t>(message);
  return std::exchange(message, message.substr(size)).substr(0, size);
}

Result<std::string> reduce(Ranks& ranks, std::string mine, const Combine& combine) {
  const unsigned me = ranks.rank();
  for (unsigned reach = 1; reach < reach_in_tree(ranks) && me + reach < ranks.size(); reach *= 2) {
    std::string upper = CKPT_TRY(pass(ranks, {}, std::nullopt, me + reach));
    mine = combine ? combine(std::move(mine), std::move(upper)) : std::move(mine.append(upper));
  }
  if (ranks.leads()) return mine;
  return pass(ranks, writable_bytes_of(mine), me - reach_in_tree(ranks), std::nullopt);
}

Result<std::string> broadcast(Ranks& ranks, std::string mine) {
  const unsigned me = ranks.rank();
  if (!ranks.leads()) mine = CKPT_TRY(pass(ranks, {}, std::nullopt, me - reach_in_tree(ranks)));
  for (unsigned reach = reach_in_tree(ranks) / 2; reach > 0; reach /= 2) {
    if (me + reach < ranks.size()) CKPT_TRY(pass(ranks, writable_bytes_of(mine), me + reach, std::nullopt));
  }
  return mine;
}

Result<std::string> all_reduce(Ranks& ranks, std::string mine, const Combine& combine) {
  return broadcast(ranks, CKPT_TRY(reduce(ranks, std::move(mine), combine)));
}

Status all_reduce(Ranks& ranks, std::span<double> numbers) {
  if (ranks.size() == 1) return {};
  std::string message;
  for (std::size_t index = 0; index < numbers.size(); ++index) {
    if (numbers[index] == 0) continue;
    pack(message, index);
    pack(message, std::exchange(numbers[index], 0));
  }
  message = CKPT_TRY(all_reduce(ranks, std::move(message)));
  for (std::string_view rest = message; !rest.empty();) {
    const auto index = unpack<std::size_t>(rest);
    numbers[index] += unpack<double>(rest);
  }
  return {};
}

Result<std::vector<std::string>> all_gather(Ranks& ranks, std::string_view mine) {
  std::string message;
  pack_text(message, mine);
  message = CKPT_TRY(all_reduce(ranks, std::move(message)));
  std::vector<std::string> all;
  for (std::string_view rest = message; !rest.empty();) all.emplace_back(unpack_text(rest));
  return all;
}

Result<std::vector<Error>> all_gather(Ranks& ranks, std::vector<Error> mine) {
  if (ranks.size() == 1) return mine;
  std::string message;
  for (Error& error : mine) {
    if (!error.rank && !ranks.leads()) error.message.insert(0, say("on rank {}, ", ranks.rank()));
    pack(message, error.code);
    for (const std::string* text : {&error.message, &error.name, &error.field, &error.path}) pack_text(message, *text);
    pack(message, error.offset.has_value());
    pack(message, error.offset.value_or(0));
    pack(message, error.rank.value_or(ranks.rank()));
  }
  message = CKPT_TRY(all_reduce(ranks, std::move(message)));
  std::vector<Error> all;
  for (std::string_view rest = message; !rest.empty();) {
    Error& error = all.emplace_back(Error{unpack<Code>(rest)});
    for (std::string* text : {&error.message, &error.name, &error.field, &error.path}) *text = unpack_text(rest);
    const bool has_offset = unpack<bool>(rest);
    if (const auto offset = unpack<std::uint64_t>(rest); has_offset) error.offset = offset;
    error.rank = unpack<unsigned>(rest);
  }
  return all;
}

// Bruck's algorithm: a text goes round the ring in hops, one for each bit of the distance that it has to go.
Result<std::string> all_to_all(Ranks& ranks, const std::map<unsigned, std::string>& mine) {
  const unsigned me = ranks.rank();
  const unsigned size = ranks.size();
  std::string held;
  for (const auto& [to, text] : mine) {
    pack(held, (to + size - me) % size);
    pack_text(held, text);
  }
  for (unsigned hop = 1; hop < size; hop *= 2) {
    std::string going;
    std::string staying;
    for (std::string_view rest = held; !rest.empty();) {
      const auto distance = unpack<unsigned>(rest);
      std::string& heap = (distance & hop) != 0 ? going : staying;
      pack(heap, distance);
      pack_text(heap, unpack_text(rest));
    }
    held = staying + CKPT_TRY(pass(ranks, writable_bytes_of(going), (me + hop) % size, (me + size - hop) % size));
  }
  std::string arrived;
  for (std::string_view rest = held; !rest.empty();) {
    std::ignore = unpack<unsigned>(rest);
    arrived += unpack_text(rest);
  }
  return arrived;
}

Status all_reduce_max(Ranks& ranks, std::span<std::uint64_t> numbers) {
  const auto larger = [](std::string_view one, std::string_view other) {
    std::string joined;
    while (!one.empty()) pack(joined, std::max(unpack<std::uint64_t>(one), unpack<std::uint64_t>(other)));
    return joined;
  };
  std::string message;
  for (const std::uint64_t number : numbers) pack(message, number);
  message = CKPT_TRY(all_reduce(ranks, std::move(message), larger));
  std::string_view rest = message;
  for (std::uint64_t& number : numbers) number = unpack<std::uint64_t>(rest);
  return {};
}

Result<unsigned> count_neighbours(Ranks& ranks) {
  std::array<char, 256> name{};
  gethostname(name.data(), name.size() - 1);
  const std::string_view machine = name.data();
  return std::ranges::count(CKPT_TRY(all_gather(ranks, machine)), machine);
}

Status agree(Ranks& ranks, const Status& mine) {
  const std::vector<Error> all = CKPT_TRY(all_gather(ranks, mine ? std::vector<Error>() : std::vector{mine.error()}));
  return all.empty() ? Status() : Failure(all.front());
}

Status check_same(Ranks& ranks, const std::string& mine, const Failure& otherwise) {
  const bool same = CKPT_TRY(broadcast(ranks, mine)) == mine;
  return agree(ranks, same ? Status() : otherwise);
}

}  // namespace ckpt
