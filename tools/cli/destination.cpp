#include "tools/cli/destination.h"

#include <algorithm>

#include "format/file/metadata.h"
#include "tools/cli/output.h"
#include "tools/convert/select.h"
#include "verify/param_names.h"

namespace ckpt::cli {
namespace {

bool is_within(const Path& inner, const Path& outer) {
  const Path real_inner = canonical_path(inner);
  const Path real_outer = canonical_path(outer);
  return std::ranges::mismatch(real_outer, real_inner).in1 == real_outer.end() &&
         any_file_system().entry(inner).value_or(Entry::none) != Entry::none;
}

}  // namespace

std::vector<Argument> Rewrite::arguments(std::vector<Argument> own) {
  own.insert(own.begin(), {positional("SRC", source_, "A checkpoint in any format, or a run folder"),
                           positional("DST", destination_, "The file or folder to make")});
  own.insert(
      own.end(),
      {option("--param-names", "FILE", names_, "The names of an optimizer's parameters in its order, one a line"),
       flag("--assume-model-order", how_.assume_model_order, "Take each of its groups to be in the model's order")});
  add_writing_arguments(own);
  return own;
}

std::vector<Argument> Rewrite::weights_arguments(std::vector<Argument> own) {
  how_.weights_only = true;
  own.push_back(required(option("-o,--output", "DST", destination_, "The file or folder to make")));
  add_writing_arguments(own);
  return own;
}

std::vector<Argument> Rewrite::selection_arguments() {
  return {flag("--weights-only", how_.weights_only, "Leave out the training state and the other modules"),
          option("--object", "NAME", how_.object, "Write the weights of this module in place of the model's")};
}

void Rewrite::add_writing_arguments(std::vector<Argument>& own) {
  own.insert(own.end(), {option("--to", "FORMAT", target_,
                                "ckpt, safetensors, torch, hf or llmc; by default as DST ends, else ckpt"),
                         flag("--allow-lossy", how_.allow_lossy, "Write even what DST's format cannot hold whole"),
                         flag("--force", how_.replace, "Replace DST if it exists"), threads_option(threads_)});
}

Result<Target> Rewrite::target() const {
  const Path extension = Path(destination_).extension();
  if (target_.empty() && extension == ".gguf") return fail(Code::BadUsage, "GGUF can be read, but not written.");
  const Target implied = target_for(destination_);
  if (target_.empty() && extension == ".bin" && implied == Target::ckpt) {
    return fail(Code::BadUsage, "both PyTorch and llm.c use .bin. Say which with --to torch or --to llmc.");
  }
  const std::optional<Target> chosen = target_.empty() ? implied : parse_target(target_);
  if (!chosen) return fail(Code::BadUsage, "--to is ckpt, safetensors, torch, hf or llmc, not \"{}\".", target_);
  return *chosen;
}

Result<OpenOptions> Rewrite::options() const {
  OpenOptions options = open_options(threads_);
  if (!names_.empty()) options.param_names = CKPT_TRY(read_param_names(any_file_system(), names_));
  return options;
}

Status Rewrite::spare(const Path& input) const {
  if (!is_within(destination_, input)) return {};
  return at(destination_, fail(Code::BadUsage, "this is an input, and inputs are never changed. Choose another DST."));
}

Result<int> Rewrite::write(const Source& source) {
  FileSystem& fs = any_file_system();
  if (how_.replace && fs.entry(destination_) == Entry::folder &&
      (is_within(source_, destination_) || is_within(".", destination_))) {
    return at(destination_, fail(Code::BadUsage, "replacing this folder would delete SRC or the working folder."));
  }
  how_.target = CKPT_TRY(target());
  how_.work = until_signal(threads_);
  const Result<std::vector<std::string>> losses = convert(fs, source, destination_, how_);
  if (!losses && caught_signal() != 0) return 128 + caught_signal();
  for (const std::string& loss : CKPT_TRY(losses)) remark("Left out: " + loss + ".");
  const auto has = [&](const char* name) { return fs.entry(Path(destination_) / name) == Entry::file; };
  if (how_.target == Target::hf && !has("config.json") && !has("adapter_config.json") &&
      origin_of(source.catalog().manifest()) != Origin::hf) {
    remark(
        say("{}: it has no config.json, which from_pretrained needs. A checkpoint has one if a Hugging Face model "
            "itself was saved, and not its state dict.{}",
            destination_, how_.object.empty() ? " If that model is a part of this one, name it with --object." : ""));
  }
  return 0;
}

void remark_on_other_modules(const Source& source) {
  const std::vector<std::string> names = other_modules(source.catalog());
  if (names.empty()) return;
  remark(say("Left out, since they are not the model's: {}. --object NAME takes another module.", some_of(names)));
}

}  // namespace ckpt::cli
