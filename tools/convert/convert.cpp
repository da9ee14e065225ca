#include "tools/convert/convert.h"

#include <algorithm>
#include <array>
#include <boost/algorithm/string/case_conv.hpp>

#include "format/foreign/hf/write.h"
#include "format/foreign/llmc/write.h"
#include "format/foreign/torch/write.h"
#include "format/run/commit.h"
#include "format/run/ownership.h"
#include "tools/convert/restyle.h"
#include "tools/convert/select.h"
#include "verify/evidence.h"

namespace ckpt {
namespace {

using foreign::Export;
using foreign::Names;

using Losses = std::vector<std::string>;

constexpr auto kTargetNames = std::to_array<std::string_view>({"ckpt", "safetensors", "torch", "hf", "llmc"});

// A model alone is one file; a name that ends in .bin asks for that.
bool makes_folder(const Source& source, const Path& destination, Target target) {
  if (target != Target::llmc) return target == Target::hf;
  const Manifest& manifest = source.catalog().manifest();
  const bool model_alone = !manifest.step && source.catalog().layout().moment_fields().empty() &&
                           std::ranges::none_of(manifest.plan, &Storage::attachment);
  return destination.extension() != ".bin" && !model_alone;
}

Status check_destination(FileSystem& fs, const Path& destination, bool folder, bool replace) {
  if (destination.filename().empty() || destination.filename() == "." || destination.filename() == "..") {
    return fail(Code::BadUsage, "the destination needs a name of its own: it is made anew, not filled.");
  }
  const Entry found = CKPT_TRY(fs.entry(destination));
  if (found == Entry::folder && !folder) {
    return fail(Code::AlreadyExists, "this is a folder, and the output is a file. Name the file.");
  }
  if (found != Entry::none && !replace) return fail(Code::AlreadyExists, "this exists. Add --force to replace it.");
  return prepare_destination(fs, destination);
}

Status plan(Export& out, Target target, bool folder, Names names) {
  if (target == Target::safetensors) return plan_safetensors(out);
  if (target == Target::torch) return plan_torch(out, names);
  if (target == Target::hf) return plan_hf_folder(out, names);
  return folder ? plan_llmc_run(out) : plan_llmc_model(out);
}

// Damage that reading the fields would not show. A misfit moment is no obstacle to dropping it.
Status check_whole(const Source& source, bool drops_state, const Work& work) {
  CKPT_TRY(source.check_index());
  for (Error& problem : source.check_rest(work)) {
    if (!drops_state || problem.code != Code::MomentShapeMismatch) return Failure(std::move(problem));
  }
  return {};
}

Failure lossy(const Losses& losses, const Conversion& how) {
  Failure refusal = fail(Code::LossyConversion, "a conversion to {} would lose:", target_name(how.target));
  for (const std::string& loss : losses) refusal.value().message.append("\n  - ").append(loss);
  refusal.value().message += fmt::format("\nAdd --allow-lossy to convert all the same{}. A .ckpt file loses nothing.",
                                         how.selects() ? "" : ", or --weights-only if the model is all that you want");
  return refusal;
}

// Sources that are each made from the one before.
class Stages {
 public:
  explicit Stages(const Source& first) : last_(&first) {}
  [[nodiscard]] const Source& last() const { return *last_; }
  // Null adds none.
  void add(std::unique_ptr<Source> next) {
    if (next) last_ = made_.emplace_back(std::move(next)).get();
  }

 private:
  const Source* last_;
  std::vector<std::unique_ptr<Source>> made_;
};

// What a target cannot hold of the weights' company is not wanted there.
Keep keep_for(Target target, bool folder) {
  if (target == Target::llmc) return Keep::description;
  return folder ? Keep::side_files : Keep::nothing;
}

Result<Losses> convert_to_foreign(FileSystem& fs, Stages& stages, const Path& destination, bool folder,
                                  const Conversion& how) {
  const Origin origin = origin_of(stages.last().catalog().manifest());
  const bool guessed = std::ranges::any_of(doubts_of(stages.last()), &Doubt::any);
  Restyled restyled;
  if (how.target == Target::hf ? has_own_conventions(origin) : how.target == Target::llmc && origin != Origin::llmc) {
    const FoundModel model = CKPT_TRY(find_model(stages.last()));
    restyled = CKPT_TRY((how.target == Target::hf ? restyle_as_hf : restyle_as_llmc)(stages.last(), model));
    stages.add(std::move(restyled.source));
  }
  if (how.selects()) {
    stages.add(CKPT_TRY(only_weights(stages.last(), "", keep_for(how.target, folder))));
    restyled.losses.clear();
  }
  stages.add(CKPT_TRY(dequantized(stages.last())));
  Export out(fs, stages.last());
  CKPT_TRY(plan(out, how.target, folder, guessed ? Names::guessed : Names::known));
  for (std::string& loss : restyled.losses) out.lose(std::move(loss));
  if (!restyled.model_loss.empty()) out.lose(restyled.model_loss);
  Losses losses = out.losses();
  if (!losses.empty() && !how.allow_lossy) return lossy(losses, how);
  if (const std::vector<std::string> names = out.left_out(); !names.empty() && !how.selects()) {
    losses.push_back(some_of(names) +
                     (folder ? ", which the folder has no place for" : ", which only a folder has a place for"));
  }
  CKPT_TRY(folder ? out.write_folder(destination, how.work) : out.write_file(destination, how.work));
  return losses;
}

}  // namespace

std::string_view target_name(Target target) { return kTargetNames.at(static_cast<std::size_t>(target)); }

std::optional<Target> parse_target(std::string_view name) {
  const auto* found = std::ranges::find(kTargetNames, name);
  return found != kTargetNames.end() ? std::optional(static_cast<Target>(found - kTargetNames.begin())) : std::nullopt;
}

Target target_for(const Path& path) {
  const std::string extension = boost::to_lower_copy(path.extension().string());
  if (extension == ".safetensors") return Target::safetensors;
  const bool torch = extension == ".pt" || extension == ".pth" || path.filename() == "pytorch_model.bin";
  return torch ? Target::torch : Target::ckpt;
}

Result<Losses> convert(FileSystem& fs, const Source& source, const Path& destination, const Conversion& how) {
  Stages stages(source);
  // transformers gets llm.c's master weights, so those must stay until the model has been found.
  const bool uses_masters = how.target == Target::hf && origin_of(source.catalog().manifest()) == Origin::llmc;
  if (!how.object.empty() || (how.selects() && !uses_masters)) {
    stages.add(CKPT_TRY(only_weights(source, how.object, Keep::description)));
  }
  const bool folder = makes_folder(stages.last(), destination, how.target);
  const Path named = folder && !destination.has_filename() ? destination.parent_path() : destination;
  CKPT_TRY(at(destination.native(), check_destination(fs, named, folder, how.replace)));
  const bool drops_state =
      how.selects() || how.target == Target::safetensors || (how.target == Target::llmc && !folder);
  if (how.target == Target::llmc && !drops_state) CKPT_TRY(check_evidence(source, how.assume_model_order));
  CKPT_TRY(check_whole(source, drops_state, how.work));
  if (how.target != Target::ckpt) return at(source.path(), convert_to_foreign(fs, stages, named, folder, how));
  return write_checkpoint(fs, named, stages.last(), {}, how.work).map([](const Written&) { return Losses(); });
}

}  // namespace ckpt
