// The processes of one job, and how they come to agree. Rank 0 leads. Every function here but size() and rank() is
// collective: all ranks call it, in the same order, from one thread.
#pragma once

#include <cstddef>
#include <span>
#include <string>
#include <vector>

#include "format/result.h"

namespace ckpt {

// A process on its own, unless a subclass connects it to others.
class Ranks {
 public:
  struct Message {
    unsigned peer;
    std::span<std::byte> bytes;
  };

  virtual ~Ranks() = default;
  [[nodiscard]] virtual unsigned rank() const { return 0; }
  [[nodiscard]] virtual unsigned size() const { return 1; }
  [[nodiscard]] bool leads() const { return rank() == 0; }

  // Returns once all are done. Between two ranks, sends meet receives of the same size in order. It cannot fail: the
  // loss of a rank ends the job.
  virtual void exchange(std::span<const Message> /*sends*/, std::span<const Message> /*receives*/) {}
};

// What each rank gave, by rank.
[[nodiscard]] std::vector<std::string> gather(Ranks& ranks, std::string mine);
// The same on the leader alone; the others get only their own.
[[nodiscard]] std::vector<std::string> gather_at_leader(Ranks& ranks, std::string mine);
// What the leader gave.
[[nodiscard]] std::string announce(Ranks& ranks, std::string mine);

// The failure of the lowest rank that has one, on all ranks.
[[nodiscard]] Status agree(Ranks& ranks, const Status& mine);

template <class T>
[[nodiscard]] Result<T> agree(Ranks& ranks, Result<T> mine) {
  CKPT_TRY(agree(ranks, mine ? Status() : Failure(mine.error())));
  return mine;
}

// For numbers of which each is known to one rank and is zero on the others: afterwards all ranks know all.
void pool(Ranks& ranks, std::span<double> numbers);

}  // namespace ckpt
