#include "format/base/json.h"
#include "format/run/head.h"
#include "format/run/leftovers.h"
#include "tools/cli/command.h"
#include "tools/cli/output.h"
#include "tools/cli/runs.h"
#include "trainer/train/measures.h"
#include "verify/health.h"

namespace ckpt::cli {
namespace {

constexpr std::uint64_t kNotGiven = -1;

std::vector<std::string> texts_of(const std::vector<Path>& paths) { return {paths.begin(), paths.end()}; }

// Where the markers have none, the trainer's flags tell it.
Retention trainers_policy(FileSystem& fs, const Path& folder) {
  TrainFlags flags;
  std::ignore = decode_flags(read_text(fs, folder / kFlagsName).value_or(std::nullopt).value_or("{}"))
                    .and_then([&](const FlagValues& values) { return apply_flags(values, flags); });
  return retention_of(flags);
}

class PruneCommand final : public Command {
 public:
  [[nodiscard]] Help help() const override {
    return {"prune", "Remove the steps that no rule keeps, aside/ and temporaries; live runs are spared",
            "  ckpt prune runs --dry-run             # by each run's own policy\n"
            "  ckpt prune run --keep 1 --keep-every 1000 --keep-best 2 --best val_loss\n\n"
            "A rule that is not given is the run's own. The newest usable step always stays."};
  }

  std::vector<Argument> arguments() override {
    return {positional("PATH", path_, "A run folder, or a folder of runs"),
            count_option("--keep", keep_, 0, "Keep the newest N healthy steps; 0 keeps all"),
            count_option("--keep-every", keep_every_, 0, "Also keep the multiples of N; 0 for none"),
            count_option("--keep-best", keep_best_, 0, "Also keep the N steps with the best scores"),
            option("--best", "NAME", best_, "The number in the log that is a step's score"),
            option("--best-mode", "min|max", best_mode_, "Whether the lowest score is the best, or the highest"),
            flag("--dry-run", dry_run_, "Only say what would be removed"),
            flag("--json", json_, "Print a line of JSON for each run"),
            threads_option(threads_)};
  }

  Result<int> run() override {
    if (!best_mode_.empty() && best_mode_ != "min" && best_mode_ != "max") {
      return fail(Code::BadUsage, "--best-mode needs min or max, not \"{}\".", best_mode_);
    }
    FileSystem& fs = any_file_system();
    int exit_code = 0;
    for (const Path& folder : CKPT_TRY(find_runs(fs, path_))) {
      const auto policy = [&](const Retention& own) {
        return policy_over(own != Retention() ? own : trainers_policy(fs, folder));
      };
      const Result<Leftovers> removed =
          prune_run(fs, folder, {policy, whole_verifier(check_health, {threads_}), dry_run_});
      if (removed || removed.error().code == Code::Locked) {
        show(folder, removed.value_or(Leftovers()), !removed);
      } else {
        remark(describe(removed.error()));
        exit_code = std::max(exit_code, static_cast<int>(fault_of(removed.error().code)));
      }
    }
    return exit_code;
  }

 private:
  [[nodiscard]] Result<Retention> policy_over(Retention policy) const {
    if (!best_.empty() && best_ != policy.best) policy = {policy.keep, policy.keep_every, policy.keep_best, best_};
    if (!best_.empty()) policy.keep_best = std::max<std::uint64_t>(policy.keep_best, 1);
    if (!best_mode_.empty()) policy.maximize = best_mode_ == "max";
    if (keep_ != kNotGiven) policy.keep = keep_;
    if (keep_every_ != kNotGiven) policy.keep_every = keep_every_;
    if (keep_best_ != kNotGiven) policy.keep_best = keep_best_;
    if (policy.keep_best != 0 && policy.best.empty()) {
      return fail(Code::BadUsage, "--keep-best needs --best, the number in the log that is a step's score.");
    }
    // Whoever names the steps to keep means that the others go, also from a run that has kept all.
    const bool names_some =
        (keep_every_ != kNotGiven && keep_every_ != 0) || (keep_best_ != kNotGiven && keep_best_ != 0);
    if (policy.keep == 0 && keep_ == kNotGiven && names_some) policy.keep = 1;
    return policy;
  }

  void show(const Path& folder, const Leftovers& removed, bool live) const {
    if (json_) {
      return print(json_line({{"path", folder.native()},
                              {"live", live},
                              {"dry_run", dry_run_},
                              {"steps", removed.steps},
                              {"files", texts_of(removed.files)},
                              {"left", texts_of(removed.others)},
                              {"bytes", removed.bytes}}));
    }
    if (live) return print(say("{}: spared, since it is being written.", folder.native()));
    for (const std::uint64_t step : removed.steps) print(say("{}", (folder / step_file_name(step)).native()));
    for (const Path& file : removed.files) print(say("{}", file.native()));
    print(removed.steps.empty() && removed.files.empty()
              ? say("{}: there is nothing to remove.", folder.native())
              : say("{}: {} these {}, which frees {}.", folder.native(), dry_run_ ? "would remove" : "removed",
                    removed.steps.size() + removed.files.size(), human_bytes(removed.bytes)));
    if (!removed.others.empty())
      remark(say("Left, since the run may not have written them: {}.", some_of(texts_of(removed.others))));
  }

  std::string path_, best_, best_mode_;
  std::uint64_t keep_ = kNotGiven, keep_every_ = kNotGiven, keep_best_ = kNotGiven;
  bool dry_run_ = false, json_ = false;
  unsigned threads_ = available_threads();
};

}  // namespace

std::unique_ptr<Command> prune_command() { return std::make_unique<PruneCommand>(); }

}  // namespace ckpt::cli
