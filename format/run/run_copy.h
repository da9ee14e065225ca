// Brings the committed steps of a run, its logs and its flags to another place (specs/run.md). It only reads the
// source, which may have a writer. The destination is a run at every moment, and loses no step: what must go is set
// aside.
#pragma once

#include <map>
#include <set>

#include "format/base/parallel.h"
#include "format/run/step_store.h"

namespace ckpt {

// Fails with BadUsage if the two paths name one place.
[[nodiscard]] Status check_other_place(const Path& from, const Path& to);

// Fails with AlreadyExists if both have steps or rollbacks, and their first events show that they are two runs.
[[nodiscard]] Status check_same_run(FileSystem& from_fs, const Path& from, FileSystem& to_fs, const Path& to);

// The destination's newest step that may be usable, if the source has none as new and no rollback that voids it. Ask
// before opening the destination, which in a bucket stops its writer. `damaged` are steps of the destination.
[[nodiscard]] Result<std::optional<std::uint64_t>> step_ahead(FileSystem& from_fs, const Path& from, FileSystem& to_fs,
                                                              const Path& to,
                                                              const std::set<std::uint64_t>& damaged = {});

class RunCopy {
 public:
  struct Plan {
    std::vector<Marker> missing;  // the source's steps that the destination lacks, newest first
    bool has_set_aside = false;
  };

  // The destination must have recovered. It remembers what it has compared, so after a failure, or once a resume may
  // have changed the source, make a new one.
  RunCopy(FileSystem& fs, Path from, StepStore& to, Work work)
      : fs_(fs), from_(std::move(from)), to_(to), work_(std::move(work)) {}

  // Reads both. Rollbacks that only the source knows of are carried out in the destination: this returns the earliest
  // step that they go back to, if that sets any aside.
  [[nodiscard]] Result<std::optional<std::uint64_t>> look();
  // As it has found them. The source's are newest first, without those that a rollback of the destination's has voided.
  [[nodiscard]] const std::vector<StepNames>& offered() const { return offered_; }
  [[nodiscard]] const Listing& destination() const { return destination_; }

  // Looks, for a destination that is not ahead. Its steps after the source's newest go aside, as at a resume.
  [[nodiscard]] Result<Plan> plan();

  // Of a source that has gone on elsewhere from an earlier step, before copy_texts(): the destination's steps since
  // then lead to none of the source's.
  [[nodiscard]] Status set_aside_other_branch();
  // Those of the destination's steps, durably. Returns whether there were any.
  [[nodiscard]] Result<bool> set_aside(const std::function<bool(const StepNames&)>& leaves);

  // Before the steps that look() has found, so that each has its lines.
  [[nodiscard]] Status copy_texts();
  // Verifies as it goes. One of the same number moves aside. Nothing if the source has pruned it meanwhile.
  [[nodiscard]] Result<std::optional<StepNames>> copy_step(std::uint64_t step);

 private:
  Result<bool> has_already(const StepNames& names);
  Status copy_log(const char* name);
  Result<StepNames> transfer(const StepNames& names);

  FileSystem& fs_;
  Path from_;
  StepStore& to_;
  Work work_;
  std::vector<StepNames> offered_;
  Listing destination_;
  std::optional<std::uint64_t> voided_after_;       // if the source has such steps
  std::set<std::uint64_t> alike_;                   // steps that both have
  std::map<std::string, std::uint64_t> text_ends_;  // up to which both have the same, and the destination no more
};

}  // namespace ckpt
