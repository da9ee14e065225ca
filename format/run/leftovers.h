// The files that a run wrote and no longer needs, and their removal (specs/run.md).
#pragma once

#include "format/run/step_index.h"
#include "format/run/survey.h"

namespace ckpt {

struct Leftovers {
  std::vector<std::uint64_t> steps;  // that no rule keeps
  std::vector<Path> files;           // temporaries, and the run's own files in aside/
  std::vector<Path> others;          // in aside/, which may be somebody else's and stay
  std::uint64_t bytes = 0;           // of the first two
};

// `usable` is a step that stays whatever the policy. Without one, only the temporaries are left over.
[[nodiscard]] Result<Leftovers> find_leftovers(FileSystem& fs, const Path& folder, const Listing& listing,
                                               StepIndex& index, std::optional<std::uint64_t> usable);

struct Pruning {
  std::function<Result<Retention>(Retention)> policy;  // from the run's own
  Verifier verify;
  bool dry_run = false;
};

// Removes them from a run that nobody is writing, or fails with Locked. The newest usable step and the best ones are
// verified in full first, without the lock, so that a job which starts meanwhile is not kept out. In a bucket, where
// nobody can tell, it prunes beside a writer and leaves that one running.
[[nodiscard]] Result<Leftovers> prune_run(FileSystem& fs, const Path& folder, const Pruning& how);

}  // namespace ckpt
