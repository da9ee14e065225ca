#include "tools/convert/copy.h"

#include "tools/cli/command.h"
#include "tools/cli/output.h"

namespace ckpt::cli {
namespace {

class CopyCommand final : public Command {
 public:
  [[nodiscard]] Help help() const override {
    return {"copy",
            "Copy a checkpoint, or a run's committed steps, between folders and buckets; it verifies as it goes",
            "  ckpt copy run s3://bucket/runs/a      # also while it trains; again, it copies only the new steps\n"
            "  ckpt copy s3://bucket/runs/a run\n"
            "  ckpt copy model.ckpt s3://bucket/models/"};
  }

  std::vector<Argument> arguments() override {
    return {positional("SRC", source_, "A checkpoint in any format, or a run"),
            positional("DST", destination_, "The file, folder or run to make, or to bring up to date"),
            flag("--force", replace_, "Verify what is there; replace damage, or another checkpoint of that name"),
            threads_option(threads_)};
  }

  Result<int> run() override {
    Copying how{open_options(threads_), replace_, [](const Path& made, std::uint64_t bytes) {
                  print(say("Copied {} ({})", made.native(), human_bytes(bytes)));
                  std::ignore = finish_output();
                }};
    how.options.work = until_signal(threads_);
    const Result<Copied> outcome = copy_checkpoints(any_file_system(), source_, destination_, how);
    if (!outcome && caught_signal() != 0) return 128 + caught_signal();
    const Copied done = CKPT_TRY(outcome);
    for (const Error& error : done.damaged) remark("Left out: " + describe(error));
    if (done.has_set_aside)
      remark(say("{} has gone back, so the later steps of {} are set aside.", source_, destination_));
    if (done.ahead) remark(say("{} is ahead, at step {}, so it stays as it is.", destination_, *done.ahead));
    print(say("{} copied, {} there already.", done.copied, done.were_there));
    return done.damaged.empty() ? 0 : 1;
  }

 private:
  std::string source_, destination_;
  bool replace_ = false;
  unsigned threads_ = available_threads();
};

}  // namespace

std::unique_ptr<Command> copy_command() { return std::make_unique<CopyCommand>(); }

}  // namespace ckpt::cli
