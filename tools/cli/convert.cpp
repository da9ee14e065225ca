#include "format/foreign/convert.h"

#include <algorithm>
#include <csignal>

#include "tools/cli/command.h"
#include "tools/cli/output.h"

namespace ckpt::cli {
namespace {

volatile std::sig_atomic_t caught_signal = 0;

// An interrupted conversion removes its temporary files.
Work until_signal(unsigned threads) {
  for (const int signal : {SIGINT, SIGTERM}) std::signal(signal, [](int number) { caught_signal = number; });
  return {threads,
          [] { return caught_signal != 0 ? fail(Code::Cancelled, "stopped; nothing was written.") : Status(); }};
}

bool is_within(const Path& inner, const Path& outer) {
  std::error_code ignored;
  const Path real_inner = std::filesystem::canonical(inner, ignored);
  const Path real_outer = std::filesystem::canonical(outer, ignored);
  return !real_outer.empty() && std::ranges::mismatch(real_outer, real_inner).in1 == real_outer.end();
}

class ConvertCommand final : public Command {
 public:
  [[nodiscard]] Help help() const override {
    return {"convert", "Convert between checkpoint formats, optimizer state included",
            "  ckpt convert checkpoint-500 model.ckpt\n"
            "  ckpt convert model.ckpt checkpoint-500-again --to hf\n"
            "  ckpt convert last.pt weights.safetensors --allow-lossy"};
  }

  std::vector<Argument> arguments() override {
    return {
        positional("SRC", source_, "A checkpoint in any format, or a run folder"),
        positional("DST", destination_, "The file or folder to make"),
        option("--to", "FORMAT", target_, "ckpt, safetensors, torch, hf or llmc; by default as DST ends, else ckpt"),
        option("--param-names", "FILE", names_, "The names of an optimizer's parameters in its order, one a line"),
        flag("--allow-lossy", how_.allow_lossy, "Convert even if something is lost"),
        flag("--force", how_.replace, "Replace DST if it exists"),
        threads_option(threads_)};
  }

  Result<int> run() override {
    FileSystem& fs = posix_file_system();
    how_.target = CKPT_TRY(target());
    OpenOptions options = open_options(threads_);
    if (!names_.empty()) options.param_names = CKPT_TRY(foreign::read_param_names(fs, names_));
    const std::unique_ptr<Source> source = CKPT_TRY(open_source(fs, source_, options));
    if (how_.replace && fs.entry(destination_) == Entry::folder &&
        (is_within(source_, destination_) || is_within(".", destination_))) {
      return at(destination_, fail(Code::BadUsage, "replacing this folder would delete SRC or the working folder."));
    }
    how_.work = until_signal(threads_);
    const Result<std::vector<std::string>> losses = foreign::convert(fs, *source, destination_, how_);
    if (!losses && caught_signal != 0) return 128 + caught_signal;
    for (const std::string& loss : CKPT_TRY(losses)) remark("Left out: " + loss + ".");
    if (source->pairing() == Pairing::inferred) {
      remark("The optimizer state was paired by its shapes, taking each group to be in model order.");
    }
    print(say("{} ({}) -> {} ({})", source->path(), source->format(), destination_, foreign::target_name(how_.target)));
    return 0;
  }

 private:
  [[nodiscard]] Result<foreign::Target> target() const {
    const Path extension = Path(destination_).extension();
    if (target_.empty() && extension == ".gguf") return fail(Code::BadUsage, "GGUF can be read, but not written.");
    const foreign::Target implied = foreign::target_for(destination_);
    if (target_.empty() && extension == ".bin" && implied == foreign::Target::ckpt) {
      return fail(Code::BadUsage, "both PyTorch and llm.c use .bin. Say which with --to torch or --to llmc.");
    }
    const std::optional<foreign::Target> chosen = target_.empty() ? implied : foreign::parse_target(target_);
    if (!chosen) return fail(Code::BadUsage, "--to is ckpt, safetensors, torch, hf or llmc, not \"{}\".", target_);
    return *chosen;
  }

  std::string source_;
  std::string destination_;
  std::string target_;
  std::string names_;
  unsigned threads_ = available_threads();
  foreign::Conversion how_;
};

}  // namespace

std::unique_ptr<Command> convert_command() { return std::make_unique<ConvertCommand>(); }

}  // namespace ckpt::cli
