#include "tools/edit/repair.h"

#include "format/base/json.h"
#include "tools/cli/destination.h"
#include "tools/cli/output.h"

namespace ckpt::cli {
namespace {

class RepairCommand final : public Command {
 public:
  [[nodiscard]] Help help() const override {
    return {"repair", "Write a sound copy of a damaged checkpoint; weights are never made up",
            "  ckpt repair model.ckpt mended.ckpt --from backup/model.ckpt\n"
            "  ckpt repair model.ckpt mended.ckpt --reset-damaged-moments"};
  }

  std::vector<Argument> arguments() override {
    return rewrite_.arguments(
        {repeated_option("--from", "COPY", copies_, "Another copy, which may be damaged elsewhere; may be repeated"),
         flag("--reset-damaged-moments", reset_, "Start anew the moments that are damaged or unhealthy"),
         flag("--json", json_, "Print what was done as JSON")});
  }

  Result<int> run() override {
    CKPT_TRY(rewrite_.target());
    CKPT_TRY(rewrite_.spare(rewrite_.source()));
    for (const std::string& copy : copies_) CKPT_TRY(rewrite_.spare(copy));
    const OpenOptions options = CKPT_TRY(rewrite_.options());
    const edit::Repair repair =
        CKPT_TRY(edit::plan_repair(any_file_system(), rewrite_.source(), copies_, reset_, options));
    if (const int stopped = CKPT_TRY(rewrite_.write(*repair.result)); stopped != 0) return stopped;
    if (!repair.reset.empty()) remark_on_pairing(*repair.result);
    if (json_) {
      print(json_line({{"path", rewrite_.destination()}, {"restored", repair.restored}, {"reset", repair.reset}}));
      return 0;
    }
    if (!repair.restored.empty()) print(say("Taken from a copy: {}", some_of(repair.restored)));
    if (!repair.reset.empty()) print(say("Moments and step reset: {}", some_of(repair.reset)));
    print(say("Wrote {}{}", rewrite_.destination(), repair.reset.empty() ? ", with all that was first saved" : ""));
    return 0;
  }

 private:
  Rewrite rewrite_;
  std::vector<std::string> copies_;
  bool reset_ = false;
  bool json_ = false;
};

}  // namespace

std::unique_ptr<Command> repair_command() { return std::make_unique<RepairCommand>(); }

}  // namespace ckpt::cli
