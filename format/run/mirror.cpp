// The half of Mirror that writes to it. Fetching from it is in mirror_fetch.cpp.
#include "format/run/mirror.h"

#include <algorithm>

#include "format/io/progress.h"
#include "format/run/ownership.h"

namespace ckpt {

void Mirror::tell(Event event) {
  const std::lock_guard lock(mutex_);
  events_.push_back(std::move(event));
}

std::vector<Event> Mirror::take_events() {
  const std::lock_guard lock(mutex_);
  return std::exchange(events_, {});
}

void Mirror::begin(const Retention& policy) {
  {
    const std::lock_guard lock(mutex_);
    policy_ = policy;
    has_resumed_anew_ = true;
  }
  notify();
  if (!thread_.valid()) thread_ = std::async(std::launch::async, [this] { keep_up(); });
}

void Mirror::notify() {
  const std::lock_guard lock(mutex_);
  ++changes_;
  changed_.notify_all();
}

void Mirror::stop() {
  {
    const std::lock_guard lock(mutex_);
    stopped_ = true;
    changed_.notify_all();
  }
  if (thread_.valid()) thread_.wait();
}

void Mirror::catch_up() {
  constexpr std::chrono::seconds kQuietWait(3);
  if (!thread_.valid() || stopped_) return;
  std::unique_lock lock(mutex_);
  const std::uint64_t wanted = ++changes_;
  is_awaited_ = true;
  changed_.notify_all();
  lock.unlock();
  std::chrono::milliseconds waited{0};
  std::ignore = Interruptible::wait([&](std::chrono::milliseconds patience) {
    if (waited < kQuietWait && (waited += patience) >= kQuietWait) {
      tell_progress(say("Waiting for the mirror {} to get the last steps. Ctrl-C gives that up.", path_.native()));
    }
    std::unique_lock waiting(mutex_);
    return changed_.wait_for(waiting, patience, [&] { return attempted_ >= wanted || stopped_; }) ||
           thread_.wait_for(std::chrono::seconds(0)) == std::future_status::ready;  // by an exception
  });
  lock.lock();
  is_awaited_ = false;
  if (copied_ >= wanted) return;
  lock.unlock();
  stop();
  const std::vector<StepRecord> records = run_index_.records();
  tell({"mirror_failed", records.empty() ? 0 : records.back().step,
        say("The mirror {} may lack the last steps. `ckpt copy` brings them there, and so does the next start.",
            path_.native())});
}

void Mirror::keep_up() {
  constexpr std::chrono::seconds kFirstPause(1), kLongestPause(60);  // after a failure
  const Interruptible scope(until_set(stopped_));
  std::chrono::seconds pause = kFirstPause;
  std::unique_lock lock(mutex_);
  while (true) {
    changed_.wait(lock, [&] { return stopped_ || copied_ < changes_; });
    if (stopped_) return;
    const std::uint64_t changes = changes_;
    const Retention policy = policy_;
    const std::set<std::uint64_t> spoiled = spoiled_;
    if (std::exchange(has_resumed_anew_, false)) opened_.copy.reset();
    lock.unlock();
    const Status pushed = push(policy, spoiled);
    note_outcome(pushed);
    lock.lock();
    attempted_ = changes;
    copied_ = pushed ? changes : copied_;
    // Whoever has taken a bucket over keeps it.
    if (!pushed && pushed.error().code == Code::Locked && opened_.store) stopped_ = true;
    changed_.notify_all();
    if (!pushed) changed_.wait_for(lock, pause, [&] { return stopped_ || (is_awaited_ && attempted_ < changes_); });
    pause = pushed ? kFirstPause : std::min(2 * pause, kLongestPause);
  }
}

void Mirror::note_outcome(const Status& pushed) {
  const std::optional<Code> before =
      std::exchange(failing_, pushed ? std::nullopt : std::optional(pushed.error().code));
  if (!pushed) opened_.copy.reset();
  const auto now = std::chrono::steady_clock::now();
  const bool is_news = failing_ != before || (failing_ && now - warned_at_ > std::chrono::minutes(30));
  if (!is_news || failing_ == Code::Cancelled) return;
  warned_at_ = now;
  const std::vector<StepRecord> records = run_index_.records();
  const std::uint64_t step = records.empty() ? 0 : records.back().step;
  if (pushed) return tell({"mirror_recovered", step, "The mirror has caught up."});
  tell({"mirror_failed", step, "The mirror gets no steps for now, and training goes on: " + describe(pushed.error()),
        failing_});
}

Status Mirror::push(const Retention& policy, const std::set<std::uint64_t>& spoiled) {
  if (!opened_.store) CKPT_TRY(check_same_run(run_.files(), run_.path(), *fs_, path_));
  if (!opened_.copy) {
    if (const std::optional<std::uint64_t> ahead =
            CKPT_TRY(step_ahead(run_.files(), run_.path(), *fs_, path_, spoiled))) {
      return at(path_.native(),
                fail(Code::StepNotNewer,
                     "it has step {}, which is newer than the run's. A new start would go on from there.", *ahead));
    }
  }
  if (!opened_.store) {
    CKPT_TRY(check_flags_are_ours(*fs_, path_));
    opened_.store = CKPT_TRY(StepStore::open(*fs_, path_));
  }
  StepStore& store = *opened_.store;
  if (!opened_.copy) {
    CKPT_TRY(store.recover());
    opened_.copy.emplace(run_.files(), run_.path(), store, Work{.threads = 2, .poll = until_set(stopped_)});
    opened_.index.reset();
    opened_.damaged.clear();
  }
  if (!spoiled.empty()) {
    CKPT_TRY(opened_.copy->look());
    CKPT_TRY(opened_.copy->set_aside([&](const StepNames& names) { return spoiled.contains(names.step); }));
    opened_.index.reset();
    const std::lock_guard lock(mutex_);
    std::erase_if(spoiled_, [&](std::uint64_t step) { return spoiled.contains(step); });
  }
  const auto count_changes = [this] {
    const std::lock_guard lock(mutex_);
    return changes_;
  };
  const std::uint64_t planned_for = count_changes();
  const RunCopy::Plan plan = CKPT_TRY(opened_.copy->plan());
  const std::vector<StepRecord> scored = run_index_.records();  // before the log that has these scores is copied
  CKPT_TRY(opened_.copy->copy_texts());
  if (!opened_.index || plan.has_set_aside) {
    CKPT_TRY(opened_.index.emplace(store.files(), store.path()).load(opened_.copy->destination(), policy));
  }
  for (const StepRecord& record : scored) opened_.index->set_score(record.step, record.score);
  for (const Marker& step : plan.missing) {
    CKPT_TRY(push_step(step, scored));
    if (count_changes() != planned_for) break;  // a newer step goes first, in the push that follows
  }
  return opened_.index->remove(opened_.index->surplus(), std::bind_front(&StepStore::remove, &store));
}

// A run that has come from the mirror lacks some of its steps, and so may keep one that the mirror would not.
Status Mirror::push_step(const Marker& step, const std::vector<StepRecord>& scored) {
  StepIndex& index = *opened_.index;
  const auto known = std::ranges::find(scored, step.step, &StepRecord::step);
  const StepRecord record{step.step, step.healthy ? StepState::healthy : StepState::unhealthy,
                          known != scored.end() ? known->score : std::nullopt};
  std::vector<StepRecord> records = index.records();
  const bool replaces = std::erase_if(records, [&](const StepRecord& one) { return one.step == step.step; }) != 0;
  const auto place = records.insert(std::ranges::lower_bound(records, step.step, {}, &StepRecord::step), record);
  if (opened_.damaged.contains(step.step) || !reasons_to_keep(index.policy(), records)[place - records.begin()].any())
    return {};

  const Result<std::optional<StepNames>> copied = opened_.copy->copy_step(step.step);
  if (!copied && fault_of(copied.error().code) == Fault::rejected) {
    opened_.damaged.insert(step.step);
    tell({"mirror_failed", step.step, say("Step {} is not mirrored: ", step.step) + describe(copied.error()),
          copied.error().code});
    return {};
  }
  const std::optional<StepNames> names = CKPT_TRY(copied);
  if (!names) return {};
  if (replaces) index.forget({step.step});
  index.add(*names, step.healthy);
  index.set_score(step.step, record.score);
  tell({"mirrored", step.step, say("Step {} is in the mirror.", step.step)});
  return {};
}

}  // namespace ckpt
