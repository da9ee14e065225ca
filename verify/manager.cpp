#include "verify/manager.h"

#include "verify/health.h"

namespace ckpt {
namespace {

double seconds_since(std::chrono::steady_clock::time_point start) {
  return std::chrono::duration<double>(std::chrono::steady_clock::now() - start).count();
}

}  // namespace

Result<std::unique_ptr<RunManager>> RunManager::open(FileSystem& fs, const Path& folder, OnEvent on_event, Ranks& ranks,
                                                     const Path& mirror, const Work& work) {
  CKPT_TRY(agree(ranks, mirror.empty() ? Status() : check_other_place(folder, mirror)));
  const RunOptions options{.check = check_health, .on_event = std::move(on_event)};
  std::unique_ptr<RunFolder> opened =
      CKPT_TRY(agree(ranks, ranks.leads() ? RunFolder::open(fs, folder, options) : nullptr));
  if (!opened) opened = RunFolder::follow(fs, folder, check_health);
  std::unique_ptr<RunManager> run(new RunManager(ranks, std::move(opened)));
  run->is_mirrored_ = !CKPT_TRY(broadcast(ranks, mirror.native())).empty();
  if (run->is_mirrored_) CKPT_TRY(agree(ranks, ranks.leads() ? run->open_mirror(fs, mirror, work) : Status()));
  return run;
}

RunManager::~RunManager() {
  std::ignore = collect();
  if (mirror_) mirror_->catch_up();
}

// A bucket is pinned here, since the environment is not to be read on another thread.
Status RunManager::open_mirror(FileSystem& fs, const Path& path, const Work& work) {
  std::shared_ptr<FileSystem> files(std::shared_ptr<void>(), &fs);
  if (is_url(path)) files = CKPT_TRY(fs.pin(path));
  mirror_ = std::make_unique<Mirror>(std::move(files), absolute_path(path), *folder_->store(), folder_->index());
  Status fetched = mirror_->fetch_newest(work);
  hear_mirror();
  return fetched;
}

void RunManager::hear_mirror() {
  if (!mirror_) return;
  for (Event& event : mirror_->take_events()) folder_->record(std::move(event));
}

// The mirror may have held a step that is no longer to be kept.
void RunManager::await_mirror() {
  if (!mirror_) return;
  mirror_->catch_up();
  hear_mirror();
  if (!busy()) folder_->prune();
}

Result<Survey> RunManager::survey(const Work& work, const std::optional<Wanted>& wanted) {
  CKPT_TRY(agree(ranks_, collect()));
  if (mirror_ && wanted && wanted->step) std::ignore = mirror_->fetch(*wanted->step, work);
  while (true) {
    Result<Survey> found = folder_->survey(work, ranks_, wanted);
    if (!is_mirrored_) return found;
    // The mirror may have a whole copy of a step that is passed over.
    const bool has_skipped = found ? !found->skipped.empty() : found.error().code == Code::NoUsableStep;
    const auto usable = found && found->chosen ? std::optional(found->chosen->step) : std::nullopt;
    const bool again = mirror_ && !wanted && has_skipped && mirror_->fetch_after(usable, work);
    hear_mirror();
    if (broadcast(ranks_, again ? "again" : "") != "again") return found;
  }
}

Status RunManager::resume(const Survey& survey, const Work& work) {
  if (busy()) return fail(Code::BadUsage, "the run has changed since its step was chosen.");
  const unsigned neighbours = CKPT_TRY(count_neighbours(ranks_));
  saver_.emplace(*folder_, policy_.spare_bytes, policy_.threads, ranks_.background(), neighbours);
  note_start(survey.chosen ? survey.chosen->step : 0);
  CKPT_TRY(agree(ranks_, folder_->resume(survey, policy_.retention, work)));
  if (mirror_) mirror_->begin(policy_.retention);
  return {};
}

Result<bool> RunManager::due(std::uint64_t step, bool insists) {
  hear_mirror();
  const Interval& interval = policy_.interval;
  const bool timely = interval.seconds > 0 && seconds_since(last_save_) >= interval.seconds;
  const bool planned = is_due(step, interval.steps) || is_due(step, policy_.retention.keep_every) ||
                       (interval.steps == 0 && folder_->index().would_be_best(step));
  double votes = insists || (ranks_.leads() && step > last_step_ && (timely || planned)) ? 1 : 0;
  CKPT_TRY(all_reduce(ranks_, std::span(&votes, 1)));
  return votes > 0;
}

void RunManager::note_start(std::uint64_t step) {
  last_step_ = step;
  last_save_ = Clock::now();
}

void RunManager::record_save(std::uint64_t step, const SaveFigures& figures) {
  folder_->record({"saved", step,
                   say("Saved step {}: {}, durable after {:.3f} s, of which training waited {:.3f} s.", step,
                       human_bytes(figures.bytes), figures.durable_seconds, figures.stall_seconds),
                   std::nullopt, figures});
  if (mirror_) mirror_->notify();
}

Result<Saved> RunManager::save(const Shard& shard, const Work& work) {
  const Clock::time_point called = Clock::now();
  CKPT_TRY(agree(ranks_, collect()));
  const std::uint64_t step = shard.catalog().manifest().step.value_or(0);
  const bool is_new = step > folder_->newest();
  Result<Written> written = folder_->commit(shard, work, ranks_);
  const double seconds = seconds_since(called);
  if (written && is_new) {
    note_start(step);
    record_save(step, {written->file_bytes, seconds, seconds});
  }
  return conclude(step, std::move(written));
}

Result<std::optional<Saved>> RunManager::start(Shard shard, double stalled_seconds) {
  if (!saver_) return at(folder_->path().native(), fail(Code::BadUsage, "resume the run before saving to it."));
  const Clock::time_point called = Clock::now();
  std::optional<Saved> before = CKPT_TRY(collect());
  const std::uint64_t step = shard.catalog().manifest().step.value_or(0);
  if (step <= folder_->newest()) {  // it can only be found to be the same
    saver_->start(std::move(shard));
    return before;
  }
  note_start(step);
  saver_->start(std::move(shard), [=, this, waited = seconds_since(called)](const Written& written, auto released_in) {
    record_save(step, {written.file_bytes, stalled_seconds + waited + released_in.count(),
                       stalled_seconds + seconds_since(called)});
  });
  return before;
}

Result<std::optional<Saved>> RunManager::settle() {
  std::optional<Saved> saved = CKPT_TRY(collect());
  CKPT_TRY(folder_->sync_log());
  if (policy_.retention.keep_best != 0) folder_->prune();
  return saved;
}

void RunManager::end(bool stopped, const std::string& failure) {
  if (!has_resumed()) return;
  std::ignore = settle();
  await_mirror();
  const std::uint64_t step = folder_->newest().value_or(0);
  if (last_save_failed_ || !failure.empty()) {
    folder_->record(
        {"failed", step, failure.empty() ? "The run has ended, and its last save has failed." : printable(failure)});
  } else {
    folder_->record({stopped ? "stopped" : "finished", step,
                     say("{} at step {}.", stopped ? "Stopped on request" : "Finished", step)});
  }
  if (mirror_) mirror_->catch_up();
}

void RunManager::release() {
  if (saver_) saver_->release();
}

bool RunManager::release_within(std::chrono::milliseconds patience) {
  return !saver_ || saver_->release_within(patience);
}

Result<bool> RunManager::has_ended() {
  double running = saver_ && !saver_->ended() ? 1 : 0;
  CKPT_TRY(all_reduce(ranks_, std::span(&running, 1)));
  return running == 0;
}

Result<std::optional<Saved>> RunManager::collect(std::chrono::milliseconds patience) {
  hear_mirror();
  std::optional<BackgroundSaver::Outcome> outcome = saver_ ? saver_->collect(patience) : std::nullopt;
  if (!outcome) return std::nullopt;
  // Whoever has cancelled a save knows of it, but other ranks do not.
  if (!outcome->written && outcome->written.error().code == Code::Cancelled && ranks_.size() == 1) return std::nullopt;
  return conclude(outcome->step, std::move(outcome->written));
}

Result<Saved> RunManager::conclude(std::uint64_t step, Result<Written> written) {
  last_save_failed_ = !written;
  if (!written) {
    last_step_ = folder_->newest().value_or(0);
    Error& error = written.error();
    error.message += error.code == Code::StepNotNewer ? " `ckpt rollback` does that."
                     : folder_->newest() && error.code != Code::Locked
                         ? say(" Step {} is not saved; the run will resume from step {}.", step, *folder_->newest())
                         : say(" Step {} is not saved.", step);
    folder_->record({"save_failed", step, describe(error), error.code});
    return Failure(std::move(error));
  }
  if (std::optional<Error>& why = written->unhealthy) {
    why->path = folder_->path() / step_file_name(step);
    folder_->record(
        {"unhealthy", step, say("Step {} is saved, but marked unhealthy: ", step) + describe(*why), why->code});
  }
  return Saved{step, std::move(written->unhealthy)};
}

}  // namespace ckpt
