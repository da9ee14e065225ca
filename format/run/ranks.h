// The processes of one job, and how they come to agree. Rank 0 leads. Every function here but size() and rank() is
// collective: all ranks call it, in the same order, one call at a time.
#pragma once

#include <functional>
#include <map>
#include <span>
#include <string>
#include <vector>

#include "format/base/result.h"

namespace ckpt {

// A process on its own, unless a subclass connects it to others.
class Ranks {
 public:
  struct Message {
    unsigned peer;
    std::span<std::byte> bytes;
  };

  virtual ~Ranks() = default;

  [[nodiscard]] static Ranks& alone();

  [[nodiscard]] virtual unsigned rank() const { return 0; }
  [[nodiscard]] virtual unsigned size() const { return 1; }
  [[nodiscard]] bool leads() const { return rank() == 0; }

  // The same ranks over a channel of their own, which a second thread may use meanwhile.
  [[nodiscard]] virtual Ranks& background() { return *this; }

  [[nodiscard]] bool connected() const { return connected_.has_value(); }

  // Returns once all are done. Between two ranks, sends meet receives of the same size in order. After a failure the
  // ranks may be out of step, so every later exchange fails too.
  [[nodiscard]] Status exchange(std::span<const Message> sends, std::span<const Message> receives);

 private:
  [[nodiscard]] virtual Status transfer(std::span<const Message> /*sends*/, std::span<const Message> /*receives*/) {
    return {};
  }

  Status connected_;
};

// In each of these, a rank has log2(size) peers at most.

// Joins the texts of two runs of ranks, of which the lower comes first.
using Combine = std::function<std::string(std::string lower, std::string upper)>;
// All ranks' texts as one, on the leader alone; the others get nothing. By default one follows the other.
[[nodiscard]] Result<std::string> reduce(Ranks& ranks, std::string mine, const Combine& combine = {});
// What the leader gave.
[[nodiscard]] Result<std::string> broadcast(Ranks& ranks, std::string mine);
// As reduce(), on every rank.
[[nodiscard]] Result<std::string> all_reduce(Ranks& ranks, std::string mine, const Combine& combine = {});
// Adds up each number over the ranks, in their order. Zeros are not sent.
[[nodiscard]] Status all_reduce(Ranks& ranks, std::span<double> numbers);
// Each number becomes the largest that any rank has in its place.
[[nodiscard]] Status all_reduce_max(Ranks& ranks, std::span<std::uint64_t> numbers);
// What each rank gave, by rank.
[[nodiscard]] Result<std::vector<std::string>> all_gather(Ranks& ranks, std::string_view mine);
// Every rank's errors, in the order of the ranks, each with its rank. Those of any but the leader also say whose.
[[nodiscard]] Result<std::vector<Error>> all_gather(Ranks& ranks, std::vector<Error> mine);
// Each rank gives texts for any ranks, and gets those that are for it, one after the other in some fixed order.
[[nodiscard]] Result<std::string> all_to_all(Ranks& ranks, const std::map<unsigned, std::string>& mine);

// How many of the ranks run on this machine.
[[nodiscard]] Result<unsigned> count_neighbours(Ranks& ranks);

// The failure of the lowest rank that has one, on all ranks.
[[nodiscard]] Status agree(Ranks& ranks, const Status& mine);

// Fails with `otherwise`, on all ranks, unless each gives the leader's text.
[[nodiscard]] Status check_same(Ranks& ranks, const std::string& mine, const Failure& otherwise);

template <class T>
[[nodiscard]] Result<T> agree(Ranks& ranks, Result<T> mine) {
  CKPT_TRY(agree(ranks, mine ? Status() : Failure(mine.error())));
  return mine;
}

// Plain values and texts in a message. All ranks are one program on one kind of machine, so bytes go as they are.
template <class T>
requires std::is_trivially_copyable_v<T>
void pack(std::string& message, const T& value) { message.append(reinterpret_cast<const char*>(&value), sizeof value); }

template <class T>
[[nodiscard]] T unpack(std::string_view& message) {
  T value{};
  message.copy(reinterpret_cast<char*>(&value), sizeof value);
  message = message.substr(sizeof value);
  return value;
}

void pack_text(std::string& message, std::string_view text);
[[nodiscard]] std::string_view unpack_text(std::string_view& message);

}  // namespace ckpt
