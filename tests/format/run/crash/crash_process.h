// A trainer on a simulated disk. It notes what the run folder has promised it, holds each resume to that, and keeps the
// world as it was before each of its changes, so that it can be killed at any of them afterwards.
#pragma once

#include <limits>
#include <set>

#include "format/run/run_folder.h"
#include "tests/format/run/plain_policy.h"
#include "tests/support/checkpoints.h"
#include "tests/support/simulated_file_system.h"
#include "verify/health.h"

namespace ckpt::testing {

inline const Path kRun = "runs/a";
inline const Work kOneThread{.threads = 1};

// What a resume can go on from.
struct Save {
  std::optional<std::uint64_t> step;
  Digest root{};
  std::string log;
  Scores steps;  // that were in the folder once it was committed, before any pruning
};

struct Promises {
  Retention policy;
  std::vector<Save> resumable{Save()};  // the one last acknowledged, then those attempted since
  std::vector<std::string> flags{""};   // the same for run.json
  std::vector<std::string> kept;        // bytes that going back must not destroy
  std::map<std::uint64_t, Save> history;
  bool log_settled = false;  // the log has been cut back, and no line added since
  bool spoiled = false;      // the test has damaged steps, and no resume has yet dealt with them

  [[nodiscard]] const Save* find(const std::optional<OpenStep>& chosen) const {
    const Digest root = chosen ? must(chosen->reader->root()) : Digest();
    const auto found = std::ranges::find(resumable, root, &Save::root);
    return found == resumable.end() ? nullptr : &*found;
  }
};

struct World {
  Disk disk;
  Promises promises;
  unsigned states = 0;    // how many have been saved: each differs from the others
  bool troubled = false;  // a call has failed, or a sync was skipped
};

// The fate of `times` calls of one kind, from the `first` on.
struct Trouble {
  static constexpr int kLasting = std::numeric_limits<int>::max();
  std::string call;
  int first = 0;
  int times = 1;
  Fate fate;
  std::string after;  // if given, only calls that follow this change count
};

// Thrown when a promise is broken.
struct Broken {
  std::string promise;
};

inline void require(bool holds, std::string_view promise) {
  if (!holds) throw Broken{std::string(promise)};
}

// Each run of digits becomes #.
inline std::string without_numbers(std::string_view text) {
  std::string plain;
  for (const char byte : text) {
    const bool digit = byte >= '0' && byte <= '9';
    if (!digit || !plain.ends_with('#')) plain += digit ? '#' : byte;
  }
  return plain;
}

// Like a patient program, it tries each action once more after a failure.
class Process {
 public:
  explicit Process(World start, Trouble trouble = {}, std::string skipped_sync = "")
      : fs_(std::move(start.disk)),
        promises_(std::move(start.promises)),
        states_(start.states),
        troubled_(start.troubled),
        trouble_(std::move(trouble)),
        skipped_sync_(std::move(skipped_sync)) {
    fs_.decide = [this](std::string_view call, const Path& path) { return decide(std::string(call), path); };
  }

  bool remembers = true;
  std::vector<World> moments;
  std::map<std::string, int> calls;
  std::set<std::string> syncs;  // each as "ACTION: sync FILE" or "ACTION: sync_folder FOLDER after CHANGE"
  std::vector<std::string> failed_actions;

  [[nodiscard]] World world() const { return {fs_.disk, promises_, states_, troubled_}; }

  Status open() {
    return act("open", [&]() -> Status {
      run_ = CKPT_TRY(RunFolder::open(fs_, kRun, {check_health, {}, std::chrono::milliseconds(0), [] { return 1.0; }}));
      return {};
    });
  }

  Status resume() {
    return act("resume", [&]() -> Status {
      const Survey survey = CKPT_TRY(run_->survey(kOneThread));
      const Save* save = promises_.find(survey.chosen);
      require(save != nullptr, "the step that was last acknowledged, or a newer one, resumes");
      CKPT_TRY(run_->resume(survey, promises_.policy, kOneThread));
      step_ = save->step.value_or(0);
      log_ = save->log;
      scores_.clear();
      promises_.resumable = {Save(*save)};
      promises_.spoiled = false;
      promises_.log_settled = true;
      check_folder();
      return {};
    });
  }

  Status write_flags(const std::string& text) {
    if (read(kFlagsName) == text) {
      promises_.flags = {text};
      return {};
    }
    promises_.flags.push_back(text);
    return act("flags", [&] { return run_->write_flags(text).map([&] { promises_.flags = {text}; }); });
  }

  void train(int steps, bool logged = true) {
    for (int done = 0; done < steps; ++done) {
      const unsigned loss = (states_ + 3 * ++step_) % 5;
      const std::string line = say(R"({{"step":{},"loss":{},"lr":0.{}1}})", step_, loss, states_);
      if (!logged) continue;
      scores_[step_] = loss;
      promises_.log_settled = false;
      log_ += line + "\n";
      run_->log(line);
    }
  }

  // Training may run `ahead` of a save, as it does of one in the background. A second try is of another state.
  Status save(int ahead = 0) {
    Save save{.step = step_, .log = log_};
    const std::uint64_t step = step_;
    save.steps = kept_now();
    save.steps[step] = scores_[step];
    train(ahead);
    return act("commit", [&]() -> Status {
      const Sample sample({.step = step, .plan = {{"w", Role::trainable, DType::f32, {5}}}}, ++states_);
      const std::unique_ptr<Source> source = sample.source();
      save.root = must(hash_checkpoint(*source, {}, kOneThread)).root;
      promises_.resumable.push_back(save);
      promises_.history[step] = save;
      return run_->commit(*source, kOneThread).map([&](const Written&) { promises_.resumable = {save}; });
    });
  }

  [[nodiscard]] std::vector<StepNames> steps() { return must(list_run(fs_, kRun)).steps; }

  Status rollback(std::uint64_t step) {
    Save target = promises_.history.at(step);
    target.steps = kept_now();
    target.steps.erase(target.steps.upper_bound(step), target.steps.end());
    promises_.resumable.push_back(target);
    promises_.log_settled = false;
    return act("rollback", [&] {
      return run_->rollback(step, kOneThread).map([&](const std::optional<Path>& moved_to) {
        promises_.resumable = {target};
        promises_.log_settled = moved_to.has_value();
      });
    });
  }

 private:
  Status act(const std::string& action, const std::function<Status()>& attempt) {
    for (int tries = 1;; ++tries) {
      action_ = tries == 1 ? action : action + " again";
      last_change_ = "the start";
      failures_ = 0;
      Status done = attempt();
      if (done) return done;
      require(failures_ > 0, "no person is needed, yet: " + describe(done.error()));
      require(fault_of(done.error().code) == Fault::system, "a failure of the system is reported as one");
      failed_actions.push_back(action);
      if (tries == 2) return done;
    }
  }

  [[nodiscard]] std::string read(const char* name) const {
    const std::optional<Disk::Id> file = fs_.disk.find(kRun / name);
    return file ? fs_.disk.bytes(*file) : "";
  }

  [[nodiscard]] Scores kept_now() const { return plainly_kept(promises_.policy, promises_.resumable.front().steps); }

  void check_folder() const {
    for (const auto& [step, score] : kept_now()) {
      require(fs_.disk.find(kRun / step_file_name(step)).has_value(), "each step that the policy keeps is there");
    }
    require(read(kLogName) == log_, "the log has each line up to the step, and no other");
    require(std::ranges::count(promises_.flags, read(kFlagsName)) > 0, "run.json survives");
    const std::map<std::string, std::string_view> all = fs_.disk.contents();
    if (fs_.disk.find(kRun / kAsideName / "rollback_0001")) {
      SimulatedFileSystem copy(fs_.disk);
      require(!read_rollbacks(copy, kRun).value_or(std::vector<Rollback>()).empty(), "a rollback is on record");
    }
    for (const std::string& bytes : promises_.kept) {
      require(std::ranges::any_of(all, [&](const auto& file) { return file.second.find(bytes) != std::string::npos; }),
              "nothing that is moved aside is lost");
    }
    if (failures_ > 0) return;  // a failure to prune only leaves more files
    std::uint64_t step_files = 0;
    for (const auto& file : all) {
      require(!file.first.ends_with(".tmp"), "a resume leaves no temporary");
      step_files += file.first.starts_with((kRun / "step_").native());
    }
    require(promises_.policy.keep == 0 || step_files <= kept_now().size(),
            "a resume leaves no more steps than are to be kept");
  }

  Fate decide(const std::string& call, const Path& path) {
    static const std::set<std::string> changes{"create", "write_some",  "resize", "sync",
                                               "rename", "make_folder", "remove", "sync_folder"};
    const bool changing = changes.contains(call) && path.filename() != kEventsName;
    if (changing && remembers) moments.push_back(world());
    ++calls[call];
    Fate fate;
    if (call == trouble_.call && (trouble_.after.empty() || trouble_.after == last_change_)) {
      if (const int number = matches_++ - trouble_.first; number >= 0 && number < trouble_.times) fate = trouble_.fate;
    }
    if (!changing) return note(fate);
    const std::string change = call + " " + without_numbers(path.native());
    if (call.starts_with("sync")) {
      const std::string site = action_ + ": " + change + (call == "sync" ? "" : " after " + last_change_);
      syncs.insert(site);
      fate.skipped = site == skipped_sync_;
    }
    last_change_ = change;
    return note(fate);
  }

  Fate note(const Fate& fate) {
    failures_ += fate.error.has_value();
    troubled_ = troubled_ || fate.error || fate.halved || fate.skipped;
    return fate;
  }

  SimulatedFileSystem fs_;
  Promises promises_;
  unsigned states_;
  bool troubled_;
  Trouble trouble_;
  std::string skipped_sync_;
  int matches_ = 0;
  int failures_ = 0;  // in this action
  std::string action_;
  std::string last_change_;
  std::unique_ptr<RunFolder> run_;
  std::uint64_t step_ = 0;
  std::string log_;
  Scores scores_;
};

}  // namespace ckpt::testing
