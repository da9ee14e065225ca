// Where a run's one writer commits, sets aside and removes steps, and keeps its logs: a folder or a bucket
// (specs/run.md). list_run() and open_text() read either. What a call has returned from is durable, unless it says not.
#pragma once

#include "format/io/files.h"
#include "format/run/listing.h"

namespace ckpt {

// One call at a time, but for the two that append.
class StepStore {
 public:
  // Makes the place if need be, tries what a save will need of it, and shuts out every other writer: a folder refuses
  // the second one with Locked, and a bucket the first at its next change.
  [[nodiscard]] static Result<std::unique_ptr<StepStore>> open(FileSystem& outside, const Path& folder);
  virtual ~StepStore() = default;

  [[nodiscard]] const Path& path() const { return folder_; }
  // For the paths that start with path().
  [[nodiscard]] FileSystem& files() const { return *pinned_; }

  // Clears what a writer has left that was cut short, or this one after a failure. It closes the log and opens the
  // events. Needed once before all that follows.
  [[nodiscard]] virtual Status recover() = 0;
  // Finishes the listing's rollback, if it has one. Then moves the steps after `step` and their lines of the log away,
  // and puts that on record. Returns where they are, or nothing if there were none.
  [[nodiscard]] virtual Result<std::optional<Path>> roll_back(Listing& listing, std::uint64_t step) = 0;
  // Durable with the next open_log() or commit().
  [[nodiscard]] virtual Status set_aside(std::span<const StepNames> steps) = 0;
  // Commits a file that is there already. Durable as set_aside() is.
  [[nodiscard]] virtual Status adopt(const Marker& marker) = 0;
  // Cuts it back to the step, which is the newest. Without one, all is cut.
  [[nodiscard]] virtual Status open_log(std::optional<std::uint64_t> step) = 0;

  // A line for a text that is not open is dropped.
  virtual void append_to_log(std::string_view line) = 0;
  virtual void append_to_events(std::string_view line) = 0;
  [[nodiscard]] virtual Status sync_log() = 0;
  // Lets readers see them, as far as it can.
  virtual void flush_events() {}

  // For the flags and the rollbacks.
  [[nodiscard]] virtual Status put_text(const std::string& name, std::string_view text) = 0;
  // For a closed log and the events: from byte `kept` on it becomes as `model` is up to `end`. What it loses goes
  // aside.
  [[nodiscard]] virtual Status splice_text(const std::string& name, std::uint64_t kept, File& model,
                                           std::uint64_t end) = 0;

  // Makes the log durable, and returns the name that the step's file must get.
  [[nodiscard]] virtual Result<std::string> begin_step(std::uint64_t step, const Retry& retry) = 0;
  // Once that file is durable. The step must have no marker yet.
  [[nodiscard]] virtual Result<StepNames> commit(const Marker& marker, const Retry& retry) = 0;
  // Adds the steps that are gone to `removed`, also if it fails. One that a reader holds stays.
  [[nodiscard]] virtual Status remove(std::span<const StepNames> steps, std::vector<std::uint64_t>& removed) = 0;

 protected:
  StepStore(std::shared_ptr<FileSystem> pinned, Path folder) : pinned_(std::move(pinned)), folder_(std::move(folder)) {}

 private:
  std::shared_ptr<FileSystem> pinned_;
  Path folder_;
};

[[nodiscard]] Result<std::unique_ptr<StepStore>> open_folder_store(FileSystem& outside, const Path& folder);
[[nodiscard]] Result<std::unique_ptr<StepStore>> open_bucket_store(FileSystem& outside, const Path& folder);

// As StepStore::remove, for one who has a folder's lock.
[[nodiscard]] Status remove_from_folder(FileSystem& fs, const Path& folder, std::span<const StepNames> steps,
                                        std::vector<std::uint64_t>& removed);

inline Result<std::unique_ptr<StepStore>> StepStore::open(FileSystem& outside, const Path& folder) {
  return (is_url(folder) ? open_bucket_store : open_folder_store)(outside, folder);
}

}  // namespace ckpt
