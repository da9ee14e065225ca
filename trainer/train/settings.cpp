#include "trainer/train/settings.h"

#include <algorithm>

#include "format/layout/checked.h"
#include "trainer/train/start.h"
#include "verify/evidence.h"
#include "verify/param_names.h"

namespace ckpt {
namespace {

// The values of `over`, and those of `under` where it has none.
FlagValues layered(FlagValues over, const FlagValues& under) {
  over.insert(under.begin(), under.end());
  return over;
}

bool agree_on(std::string_view name, const FlagValues& a, const FlagValues& b) {
  return a.contains(name) && b.contains(name) && a.find(name)->second == b.find(name)->second;
}

// Those that run.json shows of any model.
FlagValues size_flags(const ModelConfig& config) {
  return {{"arch", arch_name(config.arch)}, {"layers", config.layers},   {"heads", config.heads},
          {"channels", config.channels},    {"context", config.context}, {"vocab", config.vocab}};
}

FlagValues finer_flags(const ModelConfig& config) {
  return {{"hidden", config.hidden},          {"kv-heads", config.kv_heads},
          {"head-size", config.head_size},    {"rope-theta", config.rope_theta},
          {"untied", !config.tied},           {"norm", kNormNames.at(static_cast<std::size_t>(config.norm))},
          {"norm-groups", config.norm_groups}};
}

// However they are spelled.
bool name_the_same_start(const FlagValues& given, const FlagValues& run_json) {
  return std::ranges::any_of(std::array{"init", "continue-from"}, [&](const char* name) {
    const auto path_in = [&](const FlagValues& values) {
      const auto* text = values.contains(name) ? values.at(name).as<std::string>() : nullptr;
      return text != nullptr ? (Path(*text) / "").lexically_normal() : Path();
    };
    if (!given.contains("init") && !given.contains("continue-from")) return run_json.contains(name);
    std::error_code absent;
    return given.contains(name) && (path_in(given) == path_in(run_json) ||
                                    std::filesystem::equivalent(path_in(given), path_in(run_json), absent));
  });
}

// Finds what a run without steps starts from.
Status find_start(FileSystem& fs, const FlagValues& given, const FlagValues& run_json, FlagValues& stored,
                  const OpenOptions& options, Settings& settings) {
  if (given.contains("init") && given.contains("continue-from")) {
    return fail(Code::BadUsage, "give --init, for the weights alone, or --continue-from, but not both.");
  }
  // What an earlier attempt has filled in for itself does not bind this one.
  drop_superseded(given, stored);
  stored.erase("validation-failed-at");
  settings.began_before = name_the_same_start(given, run_json);
  if (!settings.began_before) stored.erase("began-with");
  if (given.contains("continue-from") && !settings.began_before) {
    std::erase_if(stored, [](const auto& entry) { return find_flag(entry.first)->on_change == OnChange::guarded; });
  }
  TrainFlags flags;
  CKPT_TRY(apply_flags(layered(given, stored), flags));
  if (flags.continue_from.empty() && (!flags.param_names.empty() || flags.assume_model_order)) {
    return fail(Code::BadUsage, "--param-names and --assume-model-order are for the optimizer of --continue-from.");
  }
  if (flags.init.empty() && flags.continue_from.empty()) return {};
  settings.start = flags.init.empty() ? Start::continuation : Start::init;
  OpenOptions named = options;
  if (!flags.param_names.empty()) named.param_names = CKPT_TRY(read_param_names(fs, flags.param_names));
  settings.opened = CKPT_TRY(open_start(fs, flags, named));
  settings.source = settings.opened.get();
  return settings.goes_on() ? check_evidence(*settings.source, flags.assume_model_order) : Status();
}

Status check_sizes_agree(const FlagValues& given, const FlagValues& fixed, const Settings& settings) {
  for (const auto& [name, value] : fixed) {
    const auto found = given.find(name);
    if (found == given.end() || found->second == value) continue;
    return at(settings.source->path(),
              fail(Code::FlagChanged, "this model was made with --{} {}, not {}. Leave the flag out{}.", name,
                   flag_text(value), flag_text(found->second),
                   settings.start == Start::resume ? ", or start a new run in another folder" : ""));
  }
  return {};
}

// Compares the flags with those of the checkpoint and of run.json.
Status review_changes(const TrainRequest& request, const FlagValues& run_json, Settings& settings) {
  const Manifest& manifest = settings.source->catalog().manifest();
  const FlagValues in_checkpoint = stored_flags(manifest);
  // A change that was allowed stays so until a step has been saved with it.
  const std::uint64_t next_step = settings.first_step() + 1;
  const bool pending = settings.flags.changed_for_step == next_step;
  const auto allowed = [&](const Flag& flag) {
    const auto stored = run_json.find(flag.name);
    const Value written = stored != run_json.end() ? stored->second : flag_value(flag, TrainFlags());
    return request.allow_change || (pending && written == flag_value(flag, settings.flags));
  };
  if (request.allow_change) settings.flags.changed_for_step = next_step;
  std::string refused;
  for (const Flag& flag : all_flags()) {
    if (std::string_view(flag.name) == "train") settings.data_may_change = allowed(flag);
    const bool guarded = flag.on_change == OnChange::guarded;
    if (!guarded && (flag.on_change != OnChange::recorded || settings.start != Start::resume)) continue;
    const FlagValues& before = guarded ? in_checkpoint : run_json;
    const auto old = before.find(flag.name);
    const Value now = flag_value(flag, settings.flags);
    if (old == before.end() || old->second == now) continue;
    const std::string change = say("--{} from {} to {}", flag.name, flag_text(old->second), flag_text(now));
    settings.tell("changed", "Changed " + change + ".");
    if (guarded && !allowed(flag)) refused += (refused.empty() ? "" : " and ") + change;
    if (old->first == "batch" || old->first == "seq" || old->first == "no-shuffle") settings.same_order = false;
  }
  if (refused.empty() || settings.start != Start::resume) return {};
  return at(request.out.native(),
            fail(Code::FlagChanged,
                 "changing {} would make this another run. Use the run's own values, or add --allow-change if it is "
                 "meant. Nothing was changed.",
                 refused));
}

Status fill_sizes(TrainFlags& flags) {
  if (flags.seq == 0) flags.seq = flags.context == 0 ? kDefaultSeq : std::min(kDefaultSeq, flags.context);
  if (flags.context == 0) flags.context = flags.seq;
  CKPT_TRY(check_seq(flags.seq, flags.context));
  if (flags.train.empty()) return fail(Code::BadUsage, "--train is needed: a text file, or token shards.");
  if (flags.keep_best != 0 && (flags.val.empty() || flags.val_every == 0)) {
    return fail(Code::BadUsage, "--keep-best needs validation: give --val, and a --val-every above 0.");
  }
  if (flags.arch == "gpt2" && flags.rope_theta != 0)
    return fail(Code::BadUsage, "--rope-theta needs --arch llama, qwen2 or qwen3.");
  return {};
}

Status fill_horizon(const FlagValues& given, Settings& settings) {
  TrainFlags& flags = settings.flags;
  if (flags.schedule == "constant") {
    if (given.contains("horizon") || (given.contains("min-lr") && flags.min_lr != 0)) {
      return fail(Code::BadUsage, "--horizon and --min-lr need --schedule cosine or linear.");
    }
    flags.horizon = 0;
    flags.min_lr = 0;
    return {};
  }
  if (flags.horizon == 0) flags.horizon = flags.steps;
  if (flags.min_lr > flags.lr) return fail(Code::BadUsage, "--min-lr {} is above --lr {}.", flags.min_lr, flags.lr);
  if (flags.steps > flags.horizon) {
    settings.tell("warning", say("The schedule ends at step {}, and after it the rate stays {}. To stretch it, give "
                                 "--horizon {} --allow-change.",
                                 flags.horizon, flags.min_lr, flags.steps));
  }
  return {};
}

// A new total takes effect at the next update. Those before keep their places, so that a run that has gone back skips
// the same batches again.
Status place_skip(Settings& settings) {
  TrainFlags& flags = settings.flags;
  if (!flags.skips.empty() && flags.skip_batches == parse_skip(flags.skips.back()).value().total) return {};
  const std::uint64_t done = settings.goes_on() ? stored_progress(settings.source->catalog().manifest()).skipped : 0;
  if (flags.skip_batches < done) {
    return fail(Code::BadUsage, "--skip-batches is the total, and this run has skipped {} already.", done);
  }
  std::erase_if(flags.skips,
                [&](const std::string& text) { return parse_skip(text).value().update > settings.first_step(); });
  if (flags.skip_batches > done)
    flags.skips.push_back(fmt::format("{}:{}", settings.first_step() + 1, flags.skip_batches));
  return {};
}

}  // namespace

void drop_superseded(const FlagValues& given, FlagValues& older) {
  if (given.contains("init") || given.contains("continue-from")) {
    for (const char* name : {"init", "continue-from", "param-names", "assume-model-order"}) older.erase(name);
  }
  const bool constant = given.contains("schedule") && given.at("schedule") == "constant";
  const bool from_steps = older.contains("horizon") && older.contains("steps") && older["horizon"] == older["steps"];
  if (constant || (from_steps && given.contains("steps"))) older.erase("horizon");
  if (constant) older.erase("min-lr");
}

ModelConfig config_of(const TrainFlags& flags) {
  ModelConfig config{flags.layers,  flags.heads, flags.channels,
                     flags.context, flags.vocab, find_arch(flags.arch).value()};
  if (!flags.norm.empty())
    config.norm = static_cast<NormKind>(std::ranges::find(kNormNames, flags.norm) - kNormNames.begin());
  if (config.norm == NormKind::group) config.norm_groups = flags.heads;
  // Three matrices of 8/3 the width have the parameters of GPT-2's two.
  if (config.is_llama_like()) config.hidden = units_in(units_in(flags.channels * 8, 3), 64) * 64;
  if (flags.norm_groups != 0) config.norm_groups = flags.norm_groups;
  if (flags.kv_heads != 0) config.kv_heads = flags.kv_heads;
  if (flags.head_size != 0) config.head_size = flags.head_size;
  if (flags.hidden != 0) config.hidden = flags.hidden;
  if (flags.rope_theta != 0) config.rope_theta = flags.rope_theta;
  config.tied = !flags.untied;
  return config;
}

Result<Settings> settle(FileSystem& fs, const TrainRequest& request, const FlagValues& run_json, const Source* step,
                        const OpenOptions& options) {
  Settings settings{.has_run_json = !run_json.empty()};
  FlagValues given = request.given;
  FlagValues stored = run_json;
  if (step != nullptr) {
    settings.start = Start::resume;
    settings.source = step;
    for (const Flag& flag : all_flags()) {
      const auto ignored = flag.on_change == OnChange::ignored ? given.extract(flag.name) : FlagValues::node_type();
      if (ignored.empty() || (stored.contains(flag.name) && stored[flag.name] == ignored.mapped())) continue;
      settings.tell(
          "ignored",
          say("--{} is ignored, since the folder holds a run. To start from it, use another --out.", flag.name));
    }
  } else {
    CKPT_TRY(find_start(fs, given, run_json, stored, options, settings));
  }

  FlagValues values = layered(given, stored);
  if (settings.source != nullptr) {
    settings.import = CKPT_TRY(find_import(*settings.source));
    FlagValues fixed = size_flags(settings.import->config);
    if (step != nullptr && stored.contains("seed")) fixed["seed"] = stored["seed"];
    CKPT_TRY(check_sizes_agree(given, layered(fixed, finer_flags(settings.import->config)), settings));
    values = layered(fixed, values);
  }
  if (settings.goes_on()) values = layered(values, stored_flags(settings.source->catalog().manifest()));
  CKPT_TRY(apply_flags(values, settings.flags));
  CKPT_TRY(fill_sizes(settings.flags));
  CKPT_TRY(fill_horizon(given, settings));
  CKPT_TRY(place_skip(settings));
  settings.names_other_frozen = given.contains("freeze") && !agree_on("freeze", given, stored);
  settings.validates_as_before = std::ranges::all_of(std::array{"val", "val-batches", "batch", "seq"},
                                                     [&](const char* name) { return agree_on(name, values, stored); });
  if (settings.goes_on()) CKPT_TRY(review_changes(request, run_json, settings));
  return settings;
}

}  // namespace ckpt
