#include "trainer/train/training.h"

#include <algorithm>
#include <thread>

#include "format/run/head.h"
#include "format/run/ownership.h"
#include "format/run/shares.h"
#include "trainer/kernels/isa.h"
#include "trainer/train/assembly.h"
#include "trainer/train/mpi.h"
#include "verify/health.h"

namespace ckpt {
namespace {

// A folder that holds a run, or may get one from a mirror, is locked before it is read. Any other is not touched until
// all else has succeeded.
Result<bool> holds_a_run(FileSystem& fs, const Path& folder) {
  if (CKPT_TRY(fs.entry(folder)) != Entry::folder) return false;
  CKPT_TRY(check_logs_are_ours(fs, folder));
  if (Status ours = check_flags_are_ours(fs, folder); !ours) {
    ours.error().message += " --config reads flags from a file.";
    return Failure(std::move(ours.error()));
  }
  return list_run(fs, folder).map(&Listing::holds_a_run);
}

Result<std::string> read_run_json(const RunFolder& folder) {
  return CKPT_TRY(read_text(folder.files(), folder.path() / kFlagsName)).value_or("{}");
}

// The text that the leader makes, or its failure, on every rank.
Result<std::string> from_leader(Ranks& ranks, const std::function<Result<std::string>()>& make) {
  return broadcast(ranks, CKPT_TRY(agree(ranks, ranks.leads() ? make() : "")));
}

Result<Work> use_machine(const FlagValues& given, const FlagValues& run_json) {
  CKPT_TRY(select_isa_from_environment());
  TrainFlags flags;
  CKPT_TRY(apply_flags(run_json, flags));
  CKPT_TRY(apply_flags(given, flags));
  set_threads(static_cast<int>(flags.threads));
  // Ranks that mpirun has not bound to cores of their own would each take all.
  if (flags.threads == 0 && ranks_on_this_machine() > 1) {
    const auto fair = static_cast<int>(std::thread::hardware_concurrency() / ranks_on_this_machine());
    set_threads(std::clamp(fair, 1, thread_count()));
  }
  return Work{.threads = static_cast<unsigned>(thread_count())};
}

// Collective. Ranks that differ in any of this would part ways, or wait for each other for ever.
Status check_alike(Ranks& ranks, const Training& training) {
  TrainFlags flags = training.flags;
  flags.threads = 0;
  flags.train = flags.val = {};
  flags.tokenizer = flags.init = flags.continue_from = "";
  const Manifest manifest = trainer_manifest(training.state.plan(), training.config, flags, training.progress);
  const std::string mine = encode_flags(flags) + encode_manifest(manifest) + (training.val ? "validates" : "") +
                           (isa_name() == "baseline" ? "unfused" : "");
  Hasher hasher;
  hasher.add(bytes_of(mine));
  // Of a step that is resumed, the ranks have compared the root.
  for (std::size_t storage = 0; !training.resumed && storage < training.state.plan().size(); ++storage) {
    hasher.add(training.state.bytes(storage));
  }
  return check_same(
      ranks, digest_text(hasher.digest()),
      fail(Code::BadUsage,
           "the flags, the model or the training data are not those of rank 0, or just one of the two has AVX2."));
}

// Each rank gets the weights from their owners.
Status join_replicas(Ranks& ranks, const Training& training) {
  if (ranks.size() == 1) return {};
  CKPT_TRY(check_alike(ranks, training));
  const State& state = training.state;
  std::vector<OwnedPiece> pieces = share_pieces(state.plan(), state.layout(), ranks.size());
  std::erase_if(pieces, [&](const OwnedPiece& piece) { return piece.field >= state.plan().size(); });
  return spread_pieces(ranks, state, pieces);
}

// The leader's part, before the folder is changed.
Status read_history(Training& training, const Survey& survey, bool was_a_run) {
  const RunFolder& folder = training.folder();
  if (!was_a_run && CKPT_TRY(list_run(folder.files(), folder.path())).holds_a_run()) {
    return at(folder.path().native(), fail(Code::Locked, "another trainer has just started a run here. Try again."));
  }
  training.lacks_validation = CKPT_TRY(lacks_validation(folder.files(), folder.path(), survey, training.flags));
  return {};
}

Status begin_writing(Training& training, const Survey& survey, const FlagValues& run_json, const Work& work) {
  const TrainFlags& flags = training.flags;
  const Interval interval = parse_interval(flags.save_every).value();
  training.run->set_policy({retention_of(flags), interval, parse_size(flags.save_buffer), work.threads});
  CKPT_TRY(training.run->resume(survey, work));
  const std::string text = encode_flags(flags);
  const bool changed = decode_flags(text).value_or(FlagValues()) != run_json;
  CKPT_TRY(agree(training.ranks(), changed ? training.folder().write_flags(text) : Status()));
  training.lacks_validation = CKPT_TRY(broadcast(training.ranks(), training.lacks_validation ? "yes" : "")) == "yes";
  return {};
}

}  // namespace

Result<Shard> Training::shard() {
  Manifest manifest = trainer_manifest(state.plan(), config, flags, progress);
  if (ranks().size() == 1) return Shard(CKPT_TRY(MemorySource::make(std::move(manifest), state.spans())));
  const std::shared_ptr<const Catalog> catalog = CKPT_TRY(agree(ranks(), Catalog::make(std::move(manifest))));
  const std::vector<Held> boxes = own_boxes(*catalog, ranks());
  const FieldSpans fields = state.spans();
  FieldSpans memory;
  for (const Held& box : boxes) {
    memory.push_back(fields[box.field].subspan(box.origin[0] * dtype_width(catalog->field(box.field).dtype)));
  }
  return sharding.shard(
      ranks(), catalog, boxes,
      [memory](std::size_t box, std::uint64_t start, auto out) {
        std::ranges::copy(memory[box].subspan(start, out.size()), out.begin());
        return Status();
      },
      stripe_bytes_for(folder().path()));
}

Result<Training> prepare_training(Ranks& ranks, FileSystem& fs, const TrainRequest& request,
                                  const std::function<void(const Event&)>& on_event) {
  const bool was_a_run = CKPT_TRY(from_leader(ranks, [&] {
                           return holds_a_run(fs, request.out).map([&](bool holds) {
                             return std::string(holds || !request.mirror.empty() ? "yes" : "");
                           });
                         })) == "yes";
  std::unique_ptr<RunManager> run;
  if (was_a_run)
    run = CKPT_TRY(RunManager::open(fs, request.out, on_event, ranks, request.mirror, {.poll = request.poll}));
  const std::string run_text = run ? CKPT_TRY(from_leader(ranks, [&] { return read_run_json(run->folder()); })) : "{}";
  const FlagValues run_json = CKPT_TRY(at((request.out / kFlagsName).native(), decode_flags(run_text)));
  Work work = CKPT_TRY(agree(ranks, use_machine(request.given, run_json)));
  work.poll = request.poll;
  const Survey survey = run ? CKPT_TRY(run->survey(work)) : Survey();

  const OpenOptions open_options{check_health, work, [&](const Skipped& skipped) {
                                   if (ranks.leads())
                                     on_event({"skipped", skipped.step, skipped.text(), skipped.why.code});
                                 }};
  const Source* const step = survey.chosen ? survey.chosen->reader.get() : nullptr;
  Settings settings = CKPT_TRY(agree(ranks, settle(fs, request, run_json, step, open_options)));
  Training training = CKPT_TRY(agree(ranks, assemble(ranks, fs, request, settings, work)));
  CKPT_TRY(join_replicas(ranks, training));
  training.run = run ? std::move(run) : CKPT_TRY(RunManager::open(fs, request.out, on_event, ranks));
  CKPT_TRY(agree(ranks, ranks.leads() ? read_history(training, survey, was_a_run) : Status()));
  CKPT_TRY(begin_writing(training, survey, run_json, work));
  for (const Event& event : settings.events) training.folder().record(event);
  return training;
}

}  // namespace ckpt
