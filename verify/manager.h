// The one manager that saves and resumes a run. The trainer, the C++ library and Python only translate for it.
//
//   - A step that is damaged or unhealthy is passed over, with a warning. One that merely cannot be read stops a
//   resume.
//   - An unhealthy state is saved and marked, with a warning. It is no failure, and costs no healthy step.
//   - A save that fails is an event, and the failure of the call that collects it. It is told once.
//   - One policy says when a save is due, and which steps stay.
//   - A mirror that fails is an event and a warning, and never the failure of a save.
//
// One call at a time (handle.h sees to that). Only the leader hears of events.
#pragma once

#include "format/run/background.h"
#include "format/run/mirror.h"
#include "verify/policy.h"

namespace ckpt {

struct Saved {
  std::uint64_t step;
  std::optional<Error> unhealthy;
};

class RunManager {
 public:
  using OnEvent = std::function<void(const Event&)>;  // called on the thread that saves, too

  // Collective. The leader makes the folder if need be, and takes its lock. `ranks` must outlive the result.
  // With a `mirror`, it then fetches what only that has. `fs` must outlive the result too.
  [[nodiscard]] static Result<std::unique_ptr<RunManager>> open(FileSystem& fs, const Path& folder, OnEvent on_event,
                                                                Ranks& ranks = Ranks::alone(), const Path& mirror = {},
                                                                const Work& work = {});
  // A failure of the last save can then only be noted in the folder.
  ~RunManager();

  [[nodiscard]] Ranks& ranks() const { return ranks_; }
  // For its log, its events and its flags.
  [[nodiscard]] RunFolder& folder() const { return *folder_; }

  // The next resume goes by it.
  void set_policy(SavePolicy policy) { policy_ = std::move(policy); }

  // Collective. Finds and verifies the step to go on from, and changes nothing: the caller loads it, or refuses it.
  [[nodiscard]] Result<Survey> survey(const Work& work, const std::optional<Wanted>& wanted = {});
  // Collective. Puts the folder as it was at that step. Needed before any save.
  [[nodiscard]] Status resume(const Survey& survey, const Work& work);

  [[nodiscard]] bool has_resumed() const { return saver_.has_value(); }

  // Collective. Whether the step is to be saved: by its number, by the leader's clock, or since any rank `insists`, as
  // at a request to stop. Saves that are not counted in steps would miss the best ones, so those are due as well.
  [[nodiscard]] Result<bool> due(std::uint64_t step, bool insists);

  // Collective. Each rank writes its own pieces, and on return the step is durable.
  [[nodiscard]] Result<Saved> save(const Shard& shard, const Work& work);

  // Collective. The same on another thread, once the save before has ended. That one is the result.
  // `stalled_seconds` is how long the caller has been preparing it, or waiting for that one.
  [[nodiscard]] Result<std::optional<Saved>> start(Shard shard, double stalled_seconds = 0);
  [[nodiscard]] bool busy() const { return saver_ && saver_->busy(); }
  // Returns once the shard's memory may change.
  void release();
  // The same, but it waits no longer than `patience`, and says whether that was enough.
  [[nodiscard]] bool release_within(std::chrono::milliseconds patience);
  // Collective. Whether the save in the background has ended on every rank, so that all can collect it at once.
  [[nodiscard]] Result<bool> has_ended();
  // The save in the background, if there is one and it ends within `patience`. Every rank gets the same outcome.
  [[nodiscard]] Result<std::optional<Saved>> collect(std::chrono::milliseconds patience = BackgroundSaver::kForever);

  // Collects the save, makes the log durable, and prunes by the scores that have been logged since.
  [[nodiscard]] Result<std::optional<Saved>> settle();
  // Waits for the mirror, if there is one, as Mirror::catch_up does.
  void await_mirror();
  // The writer's last word, once it has settled: that it has failed if there is a `failure`, or stopped, or finished.
  void end(bool stopped, const std::string& failure = "");

 private:
  using Clock = std::chrono::steady_clock;

  RunManager(Ranks& ranks, std::unique_ptr<RunFolder> folder) : ranks_(ranks), folder_(std::move(folder)) {}

  [[nodiscard]] Status open_mirror(FileSystem& fs, const Path& path, const Work& work);
  void hear_mirror();
  void note_start(std::uint64_t step);
  void record_save(std::uint64_t step, const SaveFigures& figures);
  [[nodiscard]] Result<Saved> conclude(std::uint64_t step, Result<Written> written);

  Ranks& ranks_;
  std::unique_ptr<RunFolder> folder_;
  bool is_mirrored_ = false;
  std::unique_ptr<Mirror> mirror_;  // the leader's
  SavePolicy policy_;
  bool last_save_failed_ = false;
  std::uint64_t last_step_ = 0;  // that was resumed, or whose save was begun and has not failed
  Clock::time_point last_save_ = Clock::now();
  std::optional<BackgroundSaver> saver_;  // from the first resume on
};

}  // namespace ckpt
