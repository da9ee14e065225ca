#include "trainer/train/arithmetic.h"

#include <boost/algorithm/string/join.hpp>
#include <set>

#include "format/base/json_value.h"
#include "format/base/value_access.h"
#include "format/optimizer/hyperparameters.h"
#include "format/optimizer/table.h"
#include "trainer/kernels/isa.h"
#include "trainer/model/conventions/hf_config.h"

namespace ckpt {
namespace {

// The result is whether the run's steps say that they are unfused. A resume never adds that, since a step's bytes must
// not depend on the release that goes on with it.
Result<bool> settle_kernels(const TrainRequest& request, Settings& settings, bool marked) {
  const bool unfused = isa_name() == "baseline";
  const std::string now = unfused ? "unfused" : "fused";
  std::string before = std::exchange(settings.flags.kernels, now);
  if (settings.start != Start::resume) return unfused;
  // A step without its run.json says only whether it is unfused.
  if (before.empty() && (marked || !settings.has_run_json)) before = marked ? "unfused" : "fused";
  if (before.empty() && unfused) {
    settings.tell("warning",
                  "Warning: the baseline kernels, which are in use here, round otherwise than AVX2's, and "
                  "nothing says which this run began with. If it began with AVX2, it now takes another way.");
  }
  if (before.empty() || before == now) return marked && unfused;
  if (request.allow_change) {
    settings.tell("changed", say("Changed the kernels from {} to {}.", before, now));
    return false;
  }
  return at(
      request.out.native(),
      fail(Code::FlagChanged,
           "this run was trained with {} multiply-adds, and the {} kernels here round otherwise. {}, or add "
           "--allow-change if other last bits will do. Nothing was changed.",
           before, isa_name(),
           unfused ? "Go on with AVX2, AVX-512 or NEON, and without CKPT_ISA=baseline" : "Set CKPT_ISA=baseline"));
}

// As PyTorch's padding_idx, which counts from the end if it is negative. transformers gives GPT-2 none.
std::optional<std::uint64_t> padding_row(const Value& id, const ModelConfig& config) {
  const auto vocab = static_cast<double>(config.vocab);
  const double row = id.number().value_or(vocab);
  if (!config.is_llama_like() || !(row >= -vocab && row < vocab)) return std::nullopt;
  return static_cast<std::uint64_t>(row < 0 ? row + vocab : row);
}

void note_dropout(const Value& config, Settings& settings) {
  std::vector<std::string> asked;
  if (config["model_type"] == "gpt2") {
    for (const char* key : {"attn_pdrop", "embd_pdrop", "resid_pdrop"}) {
      if (config[key].number().value_or(0.1) != 0) asked.emplace_back(key);
    }
  } else if (config["attention_dropout"].number().value_or(0) != 0) {
    asked.emplace_back("attention_dropout");
  }
  if (asked.empty()) return;
  settings.tell("ignored",
                say("The trainer has no dropout, so config.json's {} will not apply.", boost::join(asked, ", ")));
}

// Options that make another rule of Adam's, unless they are false or 0. All but the first two are those of its
// relatives.
constexpr std::array kOtherRules{"amsgrad", "maximize",       "caution",  "momentum_decay", "trust_clip",
                                 "d_coef",  "grad_averaging", "eps_root", "weight_lr_power"};

void list_other_rules(const Optimizer& optimizer, const Group& group, const FlagValues& given,
                      std::set<std::string>& out) {
  const auto option = [&](const char* name) { return option_of(group, name); };
  const std::string& kind = optimizer.class_name;
  const std::string shown(kind.empty() ? class_by_keys(group.options, {}) : kind);
  if (!shown.empty() && shown != "Adam" && shown != "AdamW")
    out.insert(say("the class {} with another rule than Adam's", shown));
  for (const char* name : kOtherRules) {
    if (option(name) == true || option(name).number().value_or(0) != 0) out.insert(name);
  }
  for (const char* name : {"correct_bias", "bias_correction"}) {
    if (option(name) == false) out.insert(say("{} off", name));
  }
  const bool coupled = kind == "Adam" ? option("decoupled_weight_decay") != true : option("adam_w_mode") == false;
  if (coupled && option("weight_decay").number().value_or(0) != 0 && !given.contains("weight-decay")) {
    out.insert("a weight_decay that is added to the gradient");
  }
}

// What the trainer would do otherwise than the checkpoint's optimizers, but for the flags that were given.
std::set<std::string> optimizer_differences(const Catalog& catalog, const FlagValues& given) {
  std::set<std::string> differences;
  const FlagValues ours = stored_flags(catalog.manifest());
  for (const Optimizer& optimizer : catalog.manifest().optimizers) {
    for (const Group& group : optimizer.groups) {
      const FlagValues theirs = group_flags(group);
      std::set<bool> decaying;
      for (const Member& member : group.members) {
        if (const std::optional<std::size_t> index = catalog.find(member.name))
          decaying.insert(decays(catalog.plan()[*index]));
      }
      if (!decaying.empty()) list_other_rules(optimizer, group, given, differences);
      for (const auto& [name, value] : theirs) {
        if (given.contains(name)) continue;
        const bool decay = name == "weight-decay";
        if (decay && decaying.contains(false) && value != 0.0) differences.insert("weight_decay on biases or norms");
        if ((decay ? decaying.contains(true) : !decaying.empty()) && (!ours.contains(name) || ours.at(name) != value)) {
          differences.insert(say("groups that differ in {}", name));
        }
      }
    }
  }
  return differences;
}

// A run.json shows that an earlier attempt has passed this.
Status review_optimizer(const TrainRequest& request, bool passed_before, Settings& settings) {
  const Catalog& catalog = settings.source->catalog();
  const std::string differences = boost::join(optimizer_differences(catalog, request.given), ", ");
  if (!differences.empty() && !request.allow_change && !passed_before) {
    return at(settings.source->path(),
              fail(Code::FlagChanged,
                   "its optimizer has {}. The trainer has plain AdamW, with one set of options and decay on matrices "
                   "only. Add --allow-change to go on with that, or use --init for the weights alone.",
                   differences));
  }
  if (!differences.empty()) {
    settings.tell("changed", say("The checkpoint's optimizer had {}. From here on it is plain AdamW, with one set of "
                                 "options and decay on matrices only.",
                                 differences));
  }
  const Group* group = leading_group(catalog.manifest());
  if (group == nullptr || lookup(group->options, "initial_lr").is_null() || request.given.contains("lr")) return {};
  if (settings.flags.lr == 0 && settings.flags.steps > settings.first_step()) {
    return at(settings.source->path(),
              fail(Code::BadUsage, "its scheduler has brought the rate to 0, so nothing would be learned. Give --lr."));
  }
  if (passed_before) return {};
  settings.tell("changed",
                say("The checkpoint's scheduler is not taken over: --lr is {}, the rate that it had reached, "
                    "and --schedule is {}.",
                    settings.flags.lr, settings.flags.schedule));
  return {};
}

}  // namespace

Result<Arithmetic> settle_arithmetic(const TrainRequest& request, Settings& settings) {
  const Source* const source = settings.source;
  Arithmetic arithmetic = source != nullptr ? stored_progress(source->catalog().manifest()).arithmetic : Arithmetic();
  arithmetic.unfused = CKPT_TRY(settle_kernels(request, settings, arithmetic.unfused));
  if (source == nullptr || settings.start == Start::resume) return arithmetic;
  if (settings.start == Start::continuation) {
    CKPT_TRY(review_optimizer(request, settings.began_before, settings));
    if (settings.import->origin == Origin::trainer) return arithmetic;
  }
  const std::string text = CKPT_TRY(read_side_file(*source, kHfConfigName)).value_or("null");
  const Value config = CKPT_TRY(at(source->path(), parse_python_json(text, kHfConfigName)));
  note_dropout(config, settings);
  const Value& id = config.is_null() ? source->catalog().manifest().metadata["tokenizer.ggml.padding_token_id"]
                                     : config["pad_token_id"];
  if (!arithmetic.padding) arithmetic.padding = padding_row(id, settings.import->config);
  return arithmetic;
}

}  // namespace ckpt
