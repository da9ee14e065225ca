#include "trainer/train/checkpoint.h"

#include <algorithm>
#include <unordered_set>

#include "format/optimizer/hyperparameters.h"

namespace ckpt {
namespace {

Value::Map group_options(const TrainFlags& flags, bool with_decay) {
  return {{"lr", flags.lr},
          {"betas", Value::Tuple{{flags.beta1, flags.beta2}}},
          {"eps", flags.eps},
          {"weight_decay", with_decay ? flags.weight_decay : 0.0}};
}

// The guarded flags that neither the optimizer's groups nor the loader hold.
constexpr std::array kRecipeFlags{"accumulate", "warmup", "schedule", "horizon", "min-lr", "clip"};

}  // namespace

Manifest trainer_manifest(const Plan& plan, const ModelConfig& config, const TrainFlags& flags,
                          const Progress& progress) {
  Manifest manifest{.step = progress.step, .plan = plan};
  std::vector<Group> groups{{group_options(flags, true)}, {group_options(flags, false)}};
  for (std::size_t index = 0; index < plan.size(); ++index) {
    Storage& storage = manifest.plan[index];
    storage.step.reset();
    if (storage.role != Role::trainable) continue;
    storage.step = progress.storage_steps[index];
    groups[decays(storage) ? 0 : 1].members.push_back({storage.name});
  }
  manifest.optimizers.push_back({"optimizer", "AdamW", std::move(groups)});
  const Value::Map loader{{"batch", flags.batch},
                          {"seq", flags.seq},
                          {"shuffle", !flags.no_shuffle},
                          {"seed", kShuffleSeed},
                          {"batches", progress.batches},
                          {"skipped", progress.skipped},
                          {"data", digest_text(progress.data.value())}};
  Value::Map recipe;
  for (const char* name : kRecipeFlags) recipe.push_back({name, flag_value(*find_flag(name), flags)});
  Value::Map trainer{{"recipe", recipe}, {"loader", loader}, {"sampler", progress.sampler}};
  if (progress.arithmetic.padding) trainer.push_back({"padding", *progress.arithmetic.padding});
  if (progress.arithmetic.unfused) trainer.push_back({"unfused", true});
  if (flags.precision != "f32") trainer.push_back({"precision", flags.precision});
  manifest.metadata = Value::Map{{"model", config_value(config)}, {"trainer", trainer}};
  return manifest;
}

Progress stored_progress(const Manifest& manifest) {
  const Value& trainer = manifest.metadata["trainer"];
  const auto* data = trainer["loader"]["data"].as<std::string>();
  return {.step = manifest.step.value_or(0),
          .batches = trainer["loader"]["batches"].count().value_or(0),
          .skipped = trainer["loader"]["skipped"].count().value_or(0),
          .sampler = trainer["sampler"].count().value_or(kSamplerSeed),
          .data = data != nullptr ? parse_digest(*data) : std::nullopt,
          .arithmetic = {trainer["padding"].count(), trainer["unfused"] == true}};
}

Result<std::optional<std::uint64_t>> llmc_position(const Source& source, Loader& loader) {
  const Catalog& catalog = source.catalog();
  const Value& theirs = catalog.manifest().metadata["loader"];
  const std::optional<std::uint64_t> slot = theirs["shard_index"].count();
  const std::optional<std::uint64_t> passed = theirs["sample_index"].count();
  const std::uint32_t steps = catalog.manifest().step.value_or(0);  // llm.c counts in 32 bits
  if (!slot || !passed) return std::nullopt;
  Loader::Place place{*slot, *passed, {}, {}};
  for (const auto& [key, order] :
       {std::pair("shard_order", &place.shard_order), {"sample_order", &place.batch_order}}) {
    const auto* ref = theirs[key].as<Value::Ref>();
    if (ref == nullptr) continue;
    const std::size_t field = CKPT_TRY(catalog.find_field(ref->name, FieldKind::data));
    order->resize(catalog.field(field).bytes / sizeof(std::uint32_t));
    CKPT_TRY(read_range(source, field, 0, std::as_writable_bytes(std::span(*order))));
  }
  return loader.find(place, steps);
}

FlagValues group_flags(const Group& group) {
  FlagValues values;
  const auto add = [&](const char* name, std::optional<double> number) {
    if (number) values[name] = *number;
  };
  const Hyperparameters known = hyperparameters_of(group);
  add("lr", known.lr);
  add("eps", known.eps);
  add("weight-decay", option_of(group, "weight_decay").number());
  if (known.betas) {
    add("beta1", known.betas->first);
    add("beta2", known.betas->second);
  }
  return values;
}

const Group* leading_group(const Manifest& manifest) {
  std::unordered_set<std::string_view> matrices;
  for (const Storage& storage : manifest.plan) {
    if (decays(storage)) matrices.insert(storage.name);
  }
  const Group* first = nullptr;
  for (const Optimizer& optimizer : manifest.optimizers) {
    for (const Group& group : optimizer.groups) {
      if (std::ranges::any_of(group.members, [&](const Member& member) { return matrices.contains(member.name); })) {
        return &group;
      }
      if (first == nullptr) first = &group;
    }
  }
  return first;
}

FlagValues stored_flags(const Manifest& manifest) {
  FlagValues values;
  if (const Group* group = leading_group(manifest)) values = group_flags(*group);
  for (const char* name : kRecipeFlags) {
    const Value& value = manifest.metadata["trainer"]["recipe"][name];
    if (!value.is_null() && (value != 0 || find_flag(name)->least == 0)) values[name] = value;
  }
  const Value& loader = manifest.metadata["trainer"]["loader"];
  for (const char* name : {"batch", "seq"}) {
    if (!loader[name].is_null()) values[name] = loader[name];
  }
  if (const Value& precision = manifest.metadata["trainer"]["precision"]; !loader["data"].is_null()) {
    values["precision"] = precision.is_null() ? Value("f32") : precision;
  }
  if (!loader["skipped"].is_null()) values["skip-batches"] = loader["skipped"];
  if (const bool* shuffle = loader["shuffle"].as<bool>()) values["no-shuffle"] = !*shuffle;
  if (const Value& llmc = manifest.metadata["loader"]; llmc["sample_index"].count()) {
    values["no-shuffle"] = llmc["sample_order"].is_null();
  }
  return values;
}

}  // namespace ckpt
