// Opening a run and committing to it. Going back, by resume or rollback, is in recovery.cpp.
#include "format/run/run_folder.h"

#include <thread>

#include "format/file/buffers.h"
#include "format/run/aside.h"
#include "format/run/ownership.h"

namespace ckpt {
namespace {

constexpr int kAttempts = 3;

// Errors that have a cause of their own pass through; any other means that the mount lacks the operation.
Failure unfit(const Path& folder, Error error) {
  if (error.code == Code::Locked) {
    return at(folder.native(),
              fail(Code::Locked, "another writer is using this run: {} Wait for it, or stop it.", error.message));
  }
  if (error.code == Code::IoError) {
    error.code = Code::UnfitFileSystem;
    error.message += " A run needs rename, fsync and locks: choose a folder on another file system.";
  }
  if (fault_of(error.code) == Fault::system) error.path = folder;
  return Failure(std::move(error));
}

}  // namespace

Result<std::unique_ptr<RunFolder>> RunFolder::open(FileSystem& outside, Path folder, RunOptions options) {
  CKPT_TRY(make_folders(outside, folder));
  std::shared_ptr<FileSystem> pinned = CKPT_TRY(outside.pin(folder));
  FileSystem& fs = *pinned;
  CKPT_TRY(check_logs_are_ours(fs, folder));
  Result<std::unique_ptr<Lock>> lock = fs.lock(folder / kLockName);
  if (!lock) return unfit(folder, std::move(lock.error()));
  const Path probe = folder / kProbeName;
  Status tried = publish_text(fs, probe, "");
  if (tried) tried = fs.remove(probe);
  if (tried) tried = sync_leftovers(fs, folder);
  if (!tried) return unfit(folder, std::move(tried.error()));
  return std::unique_ptr<RunFolder>(
      new RunFolder(outside, std::move(pinned), std::move(folder), std::move(options), std::move(*lock)));
}

// A rank that does not see the folder says so once it needs a file there.
std::unique_ptr<RunFolder> RunFolder::follow(FileSystem& outside, Path folder, HealthCheck check) {
  std::shared_ptr<FileSystem> pinned = outside.pin(folder).value_or(nullptr);
  return std::unique_ptr<RunFolder>(
      new RunFolder(outside, std::move(pinned), std::move(folder), {.check = std::move(check)}, nullptr));
}

Status RunFolder::write_flags(std::string_view json) {
  return lock_ ? write_atomically(fs_, folder_ / kFlagsName, json) : Status();
}

void RunFolder::log(std::string_view line) {
  if (!log_) return;
  log_->append(line);
  index_.note_line(line);
}

Status RunFolder::sync_log() { return log_ ? log_->sync() : Status(); }

void RunFolder::record(Event event) {
  event.time = options_.now();
  if (events_) events_->append(event.json());
  if (options_.on_event) options_.on_event(event);
}

Retry RunFolder::retry_policy(std::uint64_t step) {
  return [this, step](const Error& error, int attempt) {
    if (attempt == kAttempts) return false;
    record({"retried", step, say("Saving step {} failed, and is tried again: ", step) + describe(error), error.code});
    std::this_thread::sleep_for(options_.retry_pause * attempt * attempt);
    return true;
  };
}

Result<Written> RunFolder::commit(const Shard& shard, const Work& work, Ranks& ranks) {
  const std::optional<std::uint64_t> step = shard.catalog().manifest().step;
  if (!step) return at(folder_.native(), fail(Code::BadUsage, "a checkpoint in a run needs a step."));
  const bool is_old = !CKPT_TRY(broadcast(ranks, log_ && step <= newest_ ? "old" : "")).empty();
  if (is_old) return confirm_same(shard, *step, work, ranks);
  const Retry retry = retry_policy(*step);
  CKPT_TRY(agree(ranks, lock_ ? begin_commit(retry) : Status()));
  const Path path = folder_ / step_file_name(*step);
  Written written = CKPT_TRY(write_checkpoint(fs_, path, shard, options_.check, work, retry, {}, ranks));
  CKPT_TRY(agree(ranks, lock_ ? end_commit(shard.catalog(), retry, written) : Status()));
  written.unhealthy = as_the_leader_found(ranks, std::move(written.unhealthy));
  return written;
}

Status RunFolder::begin_commit(const Retry& retry) {
  if (!log_) return at(folder_.native(), fail(Code::BadUsage, "resume the run before saving to it."));
  return with_retries(retry, [&] { return withdraw_stray_marker().and_then([&] { return log_->sync(); }); });
}

Status RunFolder::end_commit(const Catalog& catalog, const Retry& retry, Written& written) {
  const std::uint64_t step = catalog.manifest().step.value();
  weigh_buffers(catalog, step, written);
  const std::string marker =
      encode_marker({step, step_file_name(step), written.file_bytes, written.root, !written.unhealthy, retention_});
  const Path marker_path = folder_ / marker_name(step);
  if (Status marked = with_retries(retry, [&] { return write_atomically(fs_, marker_path, marker); }); !marked) {
    stray_marker_ = marker_path;
    std::ignore = fs_.remove(marker_path);
    return Failure(std::move(marked.error()));
  }
  newest_ = step;
  index_.add(step, !written.unhealthy);
  prune();
  return {};
}

void RunFolder::weigh_buffers(const Catalog& catalog, std::uint64_t step, Written& written) {
  if (written.unhealthy || written.buffer_warnings.empty()) return;
  written.unhealthy = spoiled_since_earlier(fs_, folder_, index_.names(), written.buffer_warnings, options_.check);
  const std::optional<Error> first = first_in_a_buffer(catalog, written.buffer_warnings);
  if (newest_ || !first) return;
  record({"warning", step, describe(*first) + " This is the run's first step, so it counts as healthy.", first->code});
}

// If its step were saved again, a power cut could bring the old marker back beside the new file.
Status RunFolder::withdraw_stray_marker() {
  if (!stray_marker_) return {};
  if (CKPT_TRY(fs_.entry(*stray_marker_)) != Entry::none) CKPT_TRY(fs_.remove(*stray_marker_));
  CKPT_TRY(fs_.sync_folder(folder_));
  stray_marker_.reset();
  return {};
}

Result<Written> RunFolder::confirm_same(const Shard& shard, std::uint64_t step, const Work& work, Ranks& ranks) {
  Written written = CKPT_TRY(hash_checkpoint(shard, options_.check, work, ranks));
  CKPT_TRY(agree(ranks, lock_ ? check_committed(step, written.root) : Status()));
  return written;
}

Status RunFolder::check_committed(std::uint64_t step, const Digest& root) {
  const Listing listing = CKPT_TRY(list_run(fs_, folder_));
  if (const StepNames* names = listing.find(step); names != nullptr && !names->markers.empty()) {
    if (CKPT_TRY(read_marker(fs_, folder_, *names)).root == root) return {};
  }
  return at(folder_.native(),
            fail(Code::StepNotNewer,
                 "cannot save another state as step {}: the run is at step {}, and a committed step is never "
                 "rewritten. Save a later step, or roll the run back.",
                 step, newest_.value_or(0)));
}

// The step is safe by now, so a failure here only leaves more files than were asked for. A score that a power cut could
// take back must not cost the step that was the best before it.
void RunFolder::prune() {
  if (!log_) return;
  const std::vector<std::uint64_t> surplus = index_.surplus();
  Status pruned = !surplus.empty() && retention_.keep_best != 0 ? log_->sync() : Status();
  if (pruned) pruned = index_.remove(surplus);
  if (!pruned) {
    record({"prune_failed", newest_.value_or(0), "Old steps could not be removed: " + describe(pruned.error()),
            pruned.error().code});
  }
  if (retention_.keep_best != 0) tell_of_scores(!surplus.empty());
}

void RunFolder::tell_of_scores(bool removes) {
  const std::optional<StepRecord> best = index_.best();
  if (best && std::exchange(best_, best->step) != best->step) {
    record({"best", best->step,
            say("Step {} has the {} {} so far, {:.6g}, and is kept.", best->step,
                retention_.maximize ? "highest" : "lowest", retention_.best, best->score.value_or(0))});
  }
  if (best || !removes || std::exchange(told_of_no_score_, true)) return;
  record({"warning", newest_.value_or(0),
          say("Old steps are being removed, and none is kept as the best so far: the log has no {} "
              "for any saved step. Log it with the number of a step that is saved.",
              retention_.best)});
}

}  // namespace ckpt
