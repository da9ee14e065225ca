#include "tools/cli/destination.h"
#include "tools/cli/output.h"

namespace ckpt::cli {
namespace {

class ConvertCommand final : public Command {
 public:
  [[nodiscard]] Help help() const override {
    return {"convert", "Convert between checkpoint formats, optimizer state included",
            "  ckpt convert checkpoint-500 model.ckpt\n"
            "  ckpt convert model.ckpt checkpoint-500-again --to hf\n"
            "  ckpt convert last.pt weights.safetensors --weights-only\n"
            "  ckpt convert run published --to hf --object ema"};
  }

  std::vector<Argument> arguments() override { return rewrite_.arguments(rewrite_.selection_arguments()); }

  Result<int> run() override {
    const Target target = CKPT_TRY(rewrite_.target());
    const OpenOptions options = CKPT_TRY(rewrite_.options());
    const std::unique_ptr<Source> source = CKPT_TRY(open_source(any_file_system(), rewrite_.source(), options));
    if (const int stopped = CKPT_TRY(rewrite_.write(*source)); stopped != 0) return stopped;
    if (!rewrite_.selects()) remark_on_pairing(*source);
    if (rewrite_.selects_the_model()) remark_on_other_modules(*source);
    print(say("{} ({}) -> {} ({})", source->path(), source->format(), rewrite_.destination(), target_name(target)));
    return 0;
  }

 private:
  Rewrite rewrite_;
};

}  // namespace

std::unique_ptr<Command> convert_command() { return std::make_unique<ConvertCommand>(); }

}  // namespace ckpt::cli
