#include <unistd.h>

#include "tools/cli/command.h"
#include "tools/cli/output.h"

namespace ckpt::cli {
namespace {

class LatestCommand final : public Command {
 public:
  [[nodiscard]] Help help() const override {
    return {"latest", "Print the path of a run's newest step that verifies and is healthy",
            "  ckpt latest run\n"
            "  cp \"$(ckpt latest run)\" model.ckpt"};
  }

  std::vector<Argument> arguments() override { return {positional("RUN", folder_, "A run folder")}; }

  Result<int> run() override {
    const std::unique_ptr<Source> step = CKPT_TRY(open_latest(any_file_system(), folder_, open_options()));
    // A script needs the path's very bytes.
    print(isatty(STDOUT_FILENO) != 0 ? printable(step->path()) : step->path());
    return 0;
  }

 private:
  std::string folder_;
};

}  // namespace

std::unique_ptr<Command> latest_command() { return std::make_unique<LatestCommand>(); }

}  // namespace ckpt::cli
