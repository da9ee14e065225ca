// Several ranks come to one checkpoint, and share the pass that verifies it.
#pragma once

#include "format/run/ranks.h"
#include "format/run/survey.h"

namespace ckpt {

// By which ranks tell that they have opened the same: its root. Another program's is known by its manifest alone.
[[nodiscard]] Digest identity_of(const Source& source);

// Collective, though the leader and the others make different calls: the leader chooses, as a process on its own would,
// and the others follow it.
class JointReading {
 public:
  using Open = std::function<Result<std::unique_ptr<Source>>(const Path&)>;

  // Each rank knows `base`, which is or holds the checkpoint, by a path of its own.
  JointReading(Ranks& ranks, Path base, HealthCheck check, Work work)
      : ranks_(ranks), base_(std::move(base)), check_(std::move(check)), work_(std::move(work)) {}

  // For the leader, any number of times: as examine() with the check or without, each rank taking its own pieces.
  [[nodiscard]] Result<Examination> examine(const Source& source, bool with_check);
  // For the leader, at last: its choice, which may be null, or its failure.
  [[nodiscard]] Status conclude(const Result<const Source*>& choice);

  // For the others: the leader's choice, or the failure of any rank.
  [[nodiscard]] Result<std::unique_ptr<Source>> follow(const Open& open);

 private:
  enum class Order : std::uint8_t { examine, examine_with_check, take, give_up };

  [[nodiscard]] Result<std::string> give(Order order, const Source* source);
  [[nodiscard]] Result<Examination> examine_share(const Result<const Source*>& source, bool with_check);

  Ranks& ranks_;
  Path base_;
  HealthCheck check_;
  Work work_;
};

}  // namespace ckpt
