// A second place for a run's steps, which a thread keeps up (specs/run.md). The run never waits for it, except at the
// start for steps that only the mirror has, and at the end for the last ones to get there.
#pragma once

#include <condition_variable>
#include <future>

#include "format/run/event.h"
#include "format/run/run_copy.h"
#include "format/run/step_index.h"

namespace ckpt {

// One call at a time, but for notify().
class Mirror {
 public:
  // The run's store and index must outlive it.
  Mirror(std::shared_ptr<FileSystem> fs, Path path, StepStore& run, const StepIndex& index)
      : fs_(std::move(fs)), path_(std::move(path)), run_(run), run_index_(index) {}
  Mirror(const Mirror&) = delete;
  ~Mirror() { stop(); }

  // Before the run's first resume. It brings the mirror's rollbacks; its newest healthy step, if the run has none as
  // new; and its best ones. A mirror that cannot be read is only a warning if the run has steps. Another run's is an
  // error.
  [[nodiscard]] Status fetch_newest(const Work& work);
  // Whether it has brought that step, if the run lacks it.
  [[nodiscard]] bool fetch(std::uint64_t step, const Work& work);
  // Whether it has brought a step after the run's newest usable one, if there is that. It offers each step once.
  [[nodiscard]] bool fetch_after(std::optional<std::uint64_t> usable, const Work& work);

  // After each resume. From then on the run's steps are copied, and pruned there by this policy.
  void begin(const Retention& policy);
  // The run has changed.
  void notify();
  // Waits until the mirror has it all, or one more attempt has failed. After that failure it does nothing more.
  void catch_up();

  // Those that have come up since the last call. They have no time yet.
  [[nodiscard]] std::vector<Event> take_events();

 private:
  // The mirror as this one's to write.
  struct Opened {
    std::unique_ptr<StepStore> store;
    std::optional<RunCopy> copy;
    std::optional<StepIndex> index;
    std::set<std::uint64_t> damaged;  // in the run
  };

  Result<bool> fetch_first(RunCopy& copy, const std::function<bool(std::uint64_t)>& wanted, bool with_texts);
  bool fetch_if_reachable(const std::function<bool(std::uint64_t)>& wanted, const Work& work);
  Status fetch_at_start(const Work& work, bool has_steps);
  Status fetch_best(RunCopy& copy);
  void keep_up();
  Status push(const Retention& policy, const std::set<std::uint64_t>& spoiled);
  Status push_step(const Marker& step, const std::vector<StepRecord>& scored);
  void note_outcome(const Status& pushed);
  void tell(Event event);
  void stop();

  std::shared_ptr<FileSystem> fs_;
  Path path_;
  StepStore& run_;
  const StepIndex& run_index_;
  bool is_readable_ = false;
  std::set<std::uint64_t> fetched_;

  Opened opened_;  // these three are the thread's
  std::optional<Code> failing_;
  std::chrono::steady_clock::time_point warned_at_;

  std::mutex mutex_;
  std::condition_variable changed_;
  Retention policy_;
  std::set<std::uint64_t> spoiled_;  // the mirror's steps that have turned out to be damaged
  bool has_resumed_anew_ = false, is_awaited_ = false;
  std::uint64_t changes_ = 0, attempted_ = 0, copied_ = 0;  // the last two are counts of changes
  std::vector<Event> events_;
  std::atomic<bool> stopped_ = false;
  std::future<void> thread_;
};

}  // namespace ckpt
