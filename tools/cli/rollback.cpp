#include "format/run/run_folder.h"
#include "tools/cli/command.h"
#include "tools/cli/output.h"
#include "verify/health.h"

namespace ckpt::cli {
namespace {

class RollbackCommand final : public Command {
 public:
  [[nodiscard]] Help help() const override {
    return {"rollback", "Take a run back to a step; the later ones move to a new folder under aside/",
            "  ckpt rollback run 300\n"
            "  ckpt train --out run --lr 1e-4 --allow-change"};
  }

  std::vector<Argument> arguments() override {
    return {positional("RUN", folder_, "A run folder"), positional("STEP", step_, "One of its committed steps")};
  }

  Result<int> run() override {
    const std::optional<std::uint64_t> step = parse_count(step_);
    if (!step) return fail(Code::BadUsage, "STEP must be a number, not \"{}\".", step_);
    FileSystem& fs = any_file_system();
    const Listing listing = CKPT_TRY(list_run(fs, folder_));
    if (listing.steps.empty()) return at(folder_, fail(Code::NoUsableStep, "the folder has no steps to go back to."));
    // Opening a run in a bucket stops its writer, which a slip of the fingers must not.
    if (listing.has_head && *step != 0 && listing.find(*step) == nullptr)
      CKPT_TRY(survey_wanted(fs, folder_, {step}, {}));
    const std::unique_ptr<RunFolder> run = CKPT_TRY(RunFolder::open(fs, folder_, {.check = check_health}));
    const std::optional<Path> aside = CKPT_TRY(run->rollback(*step, {}));
    print(aside == folder_
              ? say("The run is back at step {}. The later steps keep their keys until `ckpt prune`.", *step)
          : aside ? say("The run is back at step {}. The later steps are in {}.", *step, aside->native())
                  : say("Step {} is the newest already: nothing was moved.", *step));
    return 0;
  }

 private:
  std::string folder_;
  std::string step_;
};

}  // namespace

std::unique_ptr<Command> rollback_command() { return std::make_unique<RollbackCommand>(); }

}  // namespace ckpt::cli
