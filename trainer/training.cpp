#include "trainer/training.h"

#include <algorithm>

#include "format/io/files.h"
#include "format/io/memory.h"
#include "format/layout/checked.h"
#include "trainer/inputs.h"
#include "trainer/kernels/isa.h"
#include "trainer/model/init.h"
#include "verify/health.h"

namespace ckpt {
namespace {

constexpr std::uint64_t kMaxFlagsBytes = 64 << 20;

Result<Plan> plan_of(const Settings& settings, const ModelConfig& config, const Inputs& inputs) {
  Plan plan = settings.import ? settings.import->plan : model_plan(config);
  for (Storage& storage : plan) {
    if (settings.goes_on()) continue;
    storage.role = Role::trainable;
    storage.step.reset();
  }
  if (std::ranges::count(plan, Role::trainable, &Storage::role) == 0) {
    return at(settings.source->path(),
              fail(Code::BadUsage, "this has no optimizer state to go on from. Use --init to train its weights."));
  }
  for (const auto& [name, file] : inputs.files) {
    plan.push_back({.name = name, .role = Role::state, .dtype = DType::u8, .shape = {file.size()}, .attachment = true});
  }
  return plan;
}

Status check_memory(const Plan& plan, const ModelConfig& config, const TrainFlags& flags) {
  const auto layout = Layout::derive(plan);
  if (!layout) return Failure(layout.error().explain(plan));
  const std::uint64_t working = Gpt2::working_bytes(config, flags.batch, flags.seq);
  const std::uint64_t available = available_memory();
  if ((Size(layout->extent()) + working).at_most(available)) return {};
  return fail(Code::OutOfMemory,
              "the run needs {} of memory for weights and moments, and {} for gradients and activations, but {} is "
              "available. Choose a smaller model, --batch or --seq.",
              human_bytes(layout->extent()), human_bytes(working), human_bytes(available));
}

Result<State> load_state(const Settings& settings, const ModelConfig& config, const Inputs& inputs, Plan plan,
                         const Work& work) {
  State state = CKPT_TRY(State::create(std::move(plan)));
  for (const auto& [name, file] : inputs.files) {
    std::ranges::copy(bytes_of(file), state.bytes(state.find(name).value()).begin());
  }
  if (!settings.import) {
    initialise_gpt2(config, static_cast<std::uint32_t>(settings.flags.seed), state);
    return state;
  }
  // A resumed step has just been examined.
  if (settings.start != Start::resume)
    CKPT_TRY(examine(*settings.source, check_health, work).and_then(&Examination::verdict));
  CKPT_TRY(load_import(*settings.source, *settings.import,
                       settings.goes_on() ? Take::weights_and_moments : Take::weights, state, work));
  return state;
}

// Where the run stands, given the data that it has now.
Result<Progress> place_in_data(const TrainRequest& request, Settings& settings, const Digest& data, Loader& loader) {
  if (!settings.goes_on()) return Progress{.data = data};
  const Catalog& catalog = settings.source->catalog();
  Progress progress = stored_progress(catalog.manifest());
  if (settings.start == Start::resume && !progress.data) {
    return at(request.out.native(), fail(Code::Unsupported,
                                         "the steps here were not saved by `ckpt train`. Use "
                                         "--continue-from with another --out."));
  }
  if (settings.start == Start::resume && progress.data != data && !settings.data_may_change) {
    return at(request.out.native(),
              fail(Code::DataChanged,
                   "the tokens of --train are not those that this run was trained on. Name the same "
                   "data, wherever it is now, or add --allow-change. Nothing was changed."));
  }
  if (settings.start == Start::continuation && settings.flags.steps < progress.step) {
    return fail(Code::BadUsage, "--steps is the total, and {} is below the checkpoint's step, {}.",
                settings.flags.steps, progress.step);
  }
  if (const std::optional<std::uint64_t> position = CKPT_TRY(llmc_position(*settings.source, loader))) {
    progress.batches = *position;
  } else if (progress.data != data || !settings.same_order) {
    settings.events.push_back(
        {"changed", progress.step, "The data or its division into batches is new, so it is read from its beginning."});
    progress.batches = 0;
  }
  if (has_other_recipe(catalog)) {
    settings.events.push_back({"changed", progress.step,
                               "The checkpoint's optimizer had other options for some parameters. From here on all "
                               "follow its first group's, with plain AdamW and decay on matrices only."});
  }
  progress.data = data;
  return progress;
}

// Everything but the run folder.
Result<Training> assemble(FileSystem& fs, const TrainRequest& request, Settings& settings, const Work& work) {
  Inputs inputs = CKPT_TRY(open_inputs(fs, request, settings, work));
  const TrainFlags& flags = settings.flags;
  const ModelConfig config{flags.layers, flags.heads, flags.channels, flags.context, flags.vocab};
  CKPT_TRY(check_config(config));
  Plan plan = CKPT_TRY(plan_of(settings, config, inputs));
  CKPT_TRY(check_memory(plan, config, flags));

  const std::uint64_t batch_tokens = flags.batch * flags.seq;  // their activations fit in memory
  Loader train = CKPT_TRY(Loader::create(fs, inputs.train, batch_tokens, config.vocab, !flags.no_shuffle));
  std::optional<Loader> val;
  if (inputs.val) {
    val = CKPT_TRY(Loader::create(fs, *inputs.val, batch_tokens, config.vocab, false));
    CKPT_TRY(scan_dataset(fs, *inputs.val, config.vocab, work));
  }
  const Digest data = CKPT_TRY(scan_dataset(fs, inputs.train, config.vocab, work));
  Progress progress = CKPT_TRY(place_in_data(request, settings, data, train));
  for (const Storage& storage : plan) progress.storage_steps.push_back(storage.step.value_or(progress.step));
  train.seek(progress.batches);

  State state = CKPT_TRY(load_state(settings, config, inputs, std::move(plan), work));
  Gpt2 model = CKPT_TRY(Gpt2::create(config, state, flags.batch, flags.seq));
  return Training{flags,
                  Work{work.threads},
                  config,
                  std::move(state),
                  std::move(model),
                  std::move(train),
                  std::move(val),
                  std::move(inputs.vocabulary),
                  std::move(progress),
                  settings.start == Start::resume};
}

Result<FlagValues> read_run_json(FileSystem& fs, const Path& folder) {
  const Path path = folder / kFlagsName;
  if (CKPT_TRY(fs.entry(path)) == Entry::none) return FlagValues();
  return at(path.native(), read_whole(fs, path, kMaxFlagsBytes).and_then(decode_flags));
}

Result<Work> use_threads(const FlagValues& given, const FlagValues& run_json) {
  TrainFlags flags;
  CKPT_TRY(apply_flags(run_json, flags));
  CKPT_TRY(apply_flags(given, flags));
  set_threads(static_cast<int>(flags.threads));
  return Work{.threads = static_cast<unsigned>(thread_count())};
}

}  // namespace

Result<std::unique_ptr<Source>> Training::source() const {
  return MemorySource::make(trainer_manifest(state.plan(), config, flags, progress), state.spans());
}

Result<Training> prepare_training(FileSystem& fs, const TrainRequest& request,
                                  const std::function<void(const Event&)>& on_event) {
  CKPT_TRY(select_isa_from_environment());
  const RunOptions run_options{.check = check_health, .on_event = on_event};

  // A folder that holds a run is locked before it is read. Any other is not touched until all else has succeeded.
  std::unique_ptr<RunFolder> run;
  FlagValues run_json;
  if (CKPT_TRY(fs.entry(request.out)) == Entry::folder && CKPT_TRY(list_run(fs, request.out)).holds_a_run()) {
    run = CKPT_TRY(RunFolder::open(fs, request.out, run_options));
    run_json = CKPT_TRY(read_run_json(fs, request.out));
  }
  Work work = CKPT_TRY(use_threads(request.given, run_json));
  work.poll = request.poll;
  Survey survey;
  if (run) survey = CKPT_TRY(run->survey(work));

  const OpenOptions open_options{check_health, work, [&](const Skipped& skipped) {
                                   on_event({"skipped", skipped.step, skipped.text(), skipped.why.code});
                                 }};
  Settings settings =
      CKPT_TRY(settle(fs, request, run_json, survey.chosen ? survey.chosen->reader.get() : nullptr, open_options));
  Training training = CKPT_TRY(assemble(fs, request, settings, work));

  if (!run) {
    run = CKPT_TRY(RunFolder::open(fs, request.out, run_options));
    if (CKPT_TRY(list_run(fs, request.out)).holds_a_run()) {
      return at(request.out.native(), fail(Code::Locked, "another trainer has just started a run here. Try again."));
    }
  }
  run->set_keep(training.flags.keep);
  CKPT_TRY(run->resume(survey, work));
  if (const std::string flags = encode_flags(training.flags); decode_flags(flags).value_or(FlagValues()) != run_json) {
    CKPT_TRY(run->write_flags(flags));
  }
  for (const Event& event : settings.events) run->record(event);
  training.run = std::move(run);
  return training;
}

}  // namespace ckpt
