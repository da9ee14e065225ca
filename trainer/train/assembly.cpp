#include "trainer/train/assembly.h"

#include <sys/mman.h>
#include <unistd.h>

#include <algorithm>

#include "format/io/memory.h"
#include "format/layout/checked.h"
#include "format/run/shares.h"
#include "trainer/train/arithmetic.h"
#include "trainer/train/roles.h"
#include "trainer/train/start.h"

namespace ckpt {
namespace {

Passes passes_of(const TrainFlags& flags, const Arithmetic& arithmetic = {}) {
  return {flags.batch, flags.seq, flags.recompute ? Purpose::recompute : Purpose::train, arithmetic.padding,
          flags.precision == "bf16" ? Precision::bf16 : Precision::f32};
}

// A sample starts from an end of text.
std::uint64_t sample_positions(const TrainFlags& flags) {
  return flags.sample_every != 0 ? flags.sample_tokens + 1 : 0;
}

Status check_ranks(const Ranks& ranks, const ModelConfig& config, const TrainFlags& flags) {
  if (ranks.size() > flags.accumulate) {
    return fail(Code::BadUsage,
                "{} ranks need a micro-batch each, but --accumulate is {}. It counts those of all ranks: raise it, or "
                "start fewer ranks.",
                ranks.size(), flags.accumulate);
  }
  if (ranks.size() > 1 && config.norm == NormKind::batch) {
    return fail(Code::BadUsage, "--norm batch needs a single rank: its running statistics follow each batch in turn.");
  }
  return {};
}

Status check_memory(const Ranks& ranks, const Plan& plan, const ModelConfig& config, const TrainFlags& flags) {
  const auto layout = Layout::derive(plan);
  if (!layout) return Failure(layout.error().explain(plan));
  std::uint64_t moments = 0;
  for (const Field& field : layout->moment_fields()) moments += field.bytes;
  const std::uint64_t share = moments / ranks.size();
  const std::uint64_t state = layout->extent() - moments + share;
  const Size working = Size(Transformer::working_bytes(config, plan, passes_of(flags))) +
                       Decoder::working_bytes(config, sample_positions(flags)) + (flags.accumulate > 1 ? share / 2 : 0);
  // The other ranks of this machine may or may not have taken theirs yet.
  const std::uint64_t available = available_memory();
  if ((working + state).at_most(available)) return {};
  return fail(Code::OutOfMemory,
              "the run needs {} of memory for weights and moments, and {} for gradients and activations, but {} is "
              "available. Choose a smaller model, --batch or --seq, or use --recompute or --freeze.",
              human_bytes(state), human_bytes(working.saturated()), human_bytes(available));
}

bool same_places(const Plan& ours, const Plan& theirs) {
  return std::ranges::equal(ours, theirs, [](const Storage& a, const Storage& b) {
    return a.name == b.name && a.role == b.role && a.dtype == b.dtype && a.shape == b.shape;
  });
}

// Frees the whole pages of a part of an Arena, and keeps huge pages from covering it.
void give_back(std::span<std::byte> unused) {
  // Arm's pages may have 64 KiB, and the system would round a shorter length up.
  const auto page = static_cast<std::size_t>(sysconf(_SC_PAGESIZE));
  void* start = unused.data();
  std::size_t bytes = unused.size();
  if (std::align(page, page, start, bytes) == nullptr) return;
  for (const int advice : {MADV_NOHUGEPAGE, MADV_DONTNEED}) madvise(start, bytes / page * page, advice);
}

// Before a load, so that no huge page reaches into them; and after it, since another format's are loaded whole.
void forget_others_moments(const Ranks& ranks, const State& state) {
  const FieldSpans spans = state.spans();
  std::span<std::byte> run;
  for (const OwnedPiece& piece : share_pieces(state.plan(), state.layout(), ranks.size())) {
    const std::span<std::byte> bytes = spans[piece.field].subspan(piece.start, piece.bytes);
    if (piece.field >= state.plan().size() && piece.owner != ranks.rank()) {
      run = {run.empty() ? bytes.data() : run.data(), bytes.data() + bytes.size()};
    } else {
      give_back(std::exchange(run, {}));
    }
  }
  give_back(run);
}

Status load_weights(const Ranks& ranks, const Settings& settings, const State& state, const Work& work) {
  const Source& source = *settings.source;
  if (settings.start == Start::resume && same_places(state.plan(), source.catalog().plan())) {
    return read_fields(source, state.spans(), work, own_pieces(source.catalog(), ranks));
  }
  const Take take = settings.goes_on() ? Take::weights_and_moments : Take::weights;
  return load_import(*settings.import, take, state, work);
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
    settings.tell("changed", "The data or its division into batches is new, so it is read from its beginning.");
    progress.batches = 0;
  }
  progress.data = data;
  return progress;
}

}  // namespace

Result<Training> assemble(const Ranks& ranks, FileSystem& fs, const TrainRequest& request, Settings& settings,
                          const Work& work) {
  Inputs inputs = CKPT_TRY(open_inputs(fs, request, settings, work));
  const TrainFlags& flags = settings.flags;
  const ModelConfig config = settings.import ? settings.import->config : config_of(flags);
  CKPT_TRY(check_config(config));
  CKPT_TRY(check_ranks(ranks, config, flags));
  Plan plan = CKPT_TRY(plan_with_roles(request, settings, config));
  for (const auto& [name, file] : inputs.files) {
    plan.push_back({.name = name, .role = Role::state, .dtype = DType::u8, .shape = {file.size()}, .attachment = true});
  }
  CKPT_TRY(check_memory(ranks, plan, config, flags));

  const std::uint64_t batch_tokens = flags.batch * flags.seq;  // their activations fit in memory
  Loader train = CKPT_TRY(Loader::create(fs, inputs.train, batch_tokens, config.vocab, !flags.no_shuffle));
  std::optional<Loader> val;
  if (inputs.val) {
    val = CKPT_TRY(Loader::create(fs, *inputs.val, batch_tokens, config.vocab, false));
    note_measure(CKPT_TRY(scan_dataset(fs, *inputs.val, config.vocab, work)), settings);
  }
  const Digest data = CKPT_TRY(scan_dataset(fs, inputs.train, config.vocab, work));
  Progress progress = CKPT_TRY(place_in_data(request, settings, data, train));
  progress.arithmetic = CKPT_TRY(settle_arithmetic(request, settings));
  for (const Storage& storage : plan) progress.storage_steps.push_back(storage.step.value_or(progress.step));

  State state = CKPT_TRY(State::create(std::move(plan)));
  if (ranks.size() > 1) forget_others_moments(ranks, state);
  if (settings.import) {
    // A resumed step has just been examined.
    if (settings.start != Start::resume) CKPT_TRY(examine_start(request, work, settings));
    CKPT_TRY(load_weights(ranks, settings, state, work));
  } else {
    initialise_model(config, static_cast<std::uint32_t>(flags.seed), state);
  }
  if (ranks.size() > 1) forget_others_moments(ranks, state);
  for (const auto& [name, file] : inputs.files) {
    std::ranges::copy(bytes_of(file), state.bytes(state.find(name).value()).begin());
  }

  Transformer model = CKPT_TRY(Transformer::create(config, state, passes_of(flags, progress.arithmetic)));
  std::optional<Decoder> decoder;
  if (flags.sample_every != 0) decoder = CKPT_TRY(Decoder::create(config, state, sample_positions(flags)));
  return Training{flags,
                  Work{work.threads},
                  config,
                  std::move(state),
                  std::move(model),
                  std::move(decoder),
                  std::move(train),
                  std::move(val),
                  std::move(inputs.vocabulary),
                  std::move(progress),
                  settings.start == Start::resume};
}

}  // namespace ckpt
