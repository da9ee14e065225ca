// The one writer of a run, in a folder or a bucket (specs/run.md). Whenever it is cut off, by a kill or by a power cut:
//   - a marker is never durable before its data, nor a step before its lines of the log;
//   - a step whose commit() returned, or a newer one, is what the next resume finds;
//   - a committed step is never rewritten, and nothing but pruning deletes one.
// It keeps to the folder that it opened, whatever becomes of that folder's name or of the working directory.
#pragma once

#include <chrono>
#include <functional>
#include <memory>
#include <optional>
#include <string>

#include "format/run/commit.h"
#include "format/run/event.h"
#include "format/run/step_index.h"
#include "format/run/step_store.h"
#include "format/run/survey.h"

namespace ckpt {

struct RunOptions {
  HealthCheck check;
  std::function<void(const Event&)> on_event;  // called on the thread that commits, too
  std::chrono::milliseconds retry_pause{250};  // before the second attempt at a save; four times that before the third
  double (*now)() = seconds_since_1970;
};

class RunFolder {
 public:
  // As StepStore::open.
  [[nodiscard]] static Result<std::unique_ptr<RunFolder>> open(FileSystem& outside, Path folder, RunOptions options);

  // For a rank other than the leader, which has opened the folder. It takes part in surveys and commits, and its
  // other calls do nothing.
  [[nodiscard]] static std::unique_ptr<RunFolder> follow(FileSystem& outside, Path folder, HealthCheck check);

  RunFolder(const RunFolder&) = delete;
  ~RunFolder() {
    if (store_) store_->flush_events();
  }

  // The leader's, or else null.
  [[nodiscard]] StepStore* store() const { return store_.get(); }
  [[nodiscard]] const Path& path() const { return folder_; }
  // For the paths that start with path().
  [[nodiscard]] FileSystem& files() const { return fs_; }
  // On the leader, once it has resumed: the step that is committed last.
  [[nodiscard]] std::optional<std::uint64_t> newest() const { return newest_; }

  // On the leader, once it has resumed: the steps and their scores.
  [[nodiscard]] const StepIndex& index() const { return index_; }

  // Finds the step to go on from, and changes nothing: the caller can still refuse it. Each rank verifies its own
  // pieces. Any but the leader gets the chosen step alone.
  [[nodiscard]] Result<Survey> survey(const Work& work, Ranks& ranks = Ranks::alone(),
                                      const std::optional<Wanted>& wanted = {}) const;

  // Puts the folder as it was when the chosen step had just been committed. Needed once before what follows.
  [[nodiscard]] Status resume(const Survey& survey, const Retention& retention, const Work& work);

  [[nodiscard]] Status write_flags(std::string_view json);
  void log(std::string_view line);  // a JSON object with an integer "step"
  [[nodiscard]] Status sync_log();
  void record(Event event);

  // Saves the shard as the step in its manifest, and prunes. On success the marker is durable. A step at or below
  // the newest is refused with StepNotNewer, unless the folder has that very state. One commit at a time.
  // Several ranks each write their own pieces.
  [[nodiscard]] Result<Written> commit(const Shard& shard, const Work& work, Ranks& ranks = Ranks::alone());
  // Again, for the scores that were logged after the last commit. Not during one.
  void prune();
  // Moves the steps after `step`, which must be usable, and their lines of the log into a new folder under aside/.
  // Returns that folder, or nothing if there was nothing to move. In a bucket they are only unlisted, and it is the
  // run's. It needs no resume() before, but one after.
  [[nodiscard]] Result<std::optional<Path>> rollback(std::uint64_t step, const Work& work);

 private:
  RunFolder(std::shared_ptr<FileSystem> files, Path folder, RunOptions options, std::unique_ptr<StepStore> store)
      : files_(std::move(files)),
        store_(std::move(store)),
        fs_(store_ ? store_->files() : *files_),
        folder_(std::move(folder)),
        options_(std::move(options)),
        index_(fs_, folder_) {}

  Result<std::optional<Path>> go_back(Listing& listing, std::uint64_t step);
  Status settle_steps(const Listing& listing, const OpenStep& chosen, const Work& work);
  Result<bool> adopt(const StepNames& names, const Work& work);
  Status mark(const OpenStep& step, bool healthy);
  Result<std::string> begin_commit(std::uint64_t step, const Retry& retry);
  Status end_commit(const Catalog& catalog, const std::string& name, const Retry& retry, Written& written);
  void weigh_buffers(const Catalog& catalog, std::uint64_t step, Written& written);
  Result<Written> confirm_same(const Shard& shard, std::uint64_t step, const Work& work, Ranks& ranks);
  Status check_committed(std::uint64_t step, const Digest& root);
  Retry retry_policy(std::uint64_t step);
  void tell_of_scores(bool removes);

  std::shared_ptr<FileSystem> files_;  // of another rank than the leader
  std::unique_ptr<StepStore> store_;
  FileSystem& fs_;
  Path folder_;
  RunOptions options_;
  StepIndex index_;
  bool has_resumed_ = false;
  std::optional<std::uint64_t> newest_;
  Retention retention_;
  std::optional<std::uint64_t> best_;  // as it was last told
  bool told_of_no_score_ = false;
};

}  // namespace ckpt
