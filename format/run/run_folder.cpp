// Opening a run and committing to it. Going back, by resume or rollback, is in recovery.cpp.
#include "format/run/run_folder.h"

#include <thread>

#include "format/file/buffers.h"

namespace ckpt {
namespace {

constexpr int kAttempts = 3;

}  // namespace

Result<std::unique_ptr<RunFolder>> RunFolder::open(FileSystem& outside, Path folder, RunOptions options) {
  std::unique_ptr<StepStore> store = CKPT_TRY(StepStore::open(outside, folder));
  return std::unique_ptr<RunFolder>(new RunFolder(nullptr, std::move(folder), std::move(options), std::move(store)));
}

// A rank that does not see the folder says so once it needs a file there.
std::unique_ptr<RunFolder> RunFolder::follow(FileSystem& outside, Path folder, HealthCheck check) {
  std::shared_ptr<FileSystem> files =
      outside.pin(folder).value_or(std::shared_ptr<FileSystem>(std::shared_ptr<void>(), &outside));
  return std::unique_ptr<RunFolder>(
      new RunFolder(std::move(files), std::move(folder), {.check = std::move(check)}, nullptr));
}

Status RunFolder::write_flags(std::string_view json) { return store_ ? store_->put_text(kFlagsName, json) : Status(); }

void RunFolder::log(std::string_view line) {
  if (!has_resumed_) return;
  store_->append_to_log(line);
  index_.note_line(line);
}

Status RunFolder::sync_log() { return has_resumed_ ? store_->sync_log() : Status(); }

void RunFolder::record(Event event) {
  event.time = options_.now();
  if (store_) store_->append_to_events(event.json());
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
  const bool is_old = !CKPT_TRY(broadcast(ranks, has_resumed_ && step <= newest_ ? "old" : "")).empty();
  if (is_old) return confirm_same(shard, *step, work, ranks);
  const Retry retry = retry_policy(*step);
  std::string name = CKPT_TRY(agree(ranks, store_ ? begin_commit(*step, retry) : ""));
  name = CKPT_TRY(broadcast(ranks, std::move(name)));
  Written written = CKPT_TRY(write_checkpoint(fs_, folder_ / name, shard, options_.check, work, retry, {}, ranks));
  CKPT_TRY(agree(ranks, store_ ? end_commit(shard.catalog(), name, retry, written) : Status()));
  written.unhealthy = as_the_leader_found(ranks, std::move(written.unhealthy));
  return written;
}

Result<std::string> RunFolder::begin_commit(std::uint64_t step, const Retry& retry) {
  if (!has_resumed_) return at(folder_.native(), fail(Code::BadUsage, "resume the run before saving to it."));
  return store_->begin_step(step, retry);
}

Status RunFolder::end_commit(const Catalog& catalog, const std::string& name, const Retry& retry, Written& written) {
  const std::uint64_t step = catalog.manifest().step.value();
  weigh_buffers(catalog, step, written);
  const Marker marker{step, name, written.file_bytes, written.root, !written.unhealthy, retention_};
  index_.add(CKPT_TRY(store_->commit(marker, retry)), marker.healthy);
  newest_ = step;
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

Result<Written> RunFolder::confirm_same(const Shard& shard, std::uint64_t step, const Work& work, Ranks& ranks) {
  Written written = CKPT_TRY(hash_checkpoint(shard, options_.check, work, ranks));
  CKPT_TRY(agree(ranks, store_ ? check_committed(step, written.root) : Status()));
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
  if (!has_resumed_) return;
  const std::vector<std::uint64_t> surplus = index_.surplus();
  Status pruned = !surplus.empty() && retention_.keep_best != 0 ? store_->sync_log() : Status();
  if (pruned) pruned = index_.remove(surplus, std::bind_front(&StepStore::remove, store_.get()));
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
