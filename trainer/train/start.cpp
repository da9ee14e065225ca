#include "trainer/train/start.h"

#include "format/foreign/llmc/files.h"
#include "format/io/files.h"
#include "verify/health.h"

namespace ckpt {
namespace {

Path start_path(const TrainFlags& flags) { return flags.init.empty() ? flags.continue_from : flags.init; }

// Other attachments, such as a log beside the weights, may change and make no difference.
bool bears_on_training(const Storage& storage) { return !storage.attachment || storage.name == "tokenizer.json"; }

}  // namespace

Result<std::unique_ptr<Source>> open_start(FileSystem& fs, const TrainFlags& flags, const OpenOptions& options) {
  const Path path = start_path(flags);
  if (const std::optional<std::uint64_t> step = parse_stamp(flags.began_with).step) {
    for (const std::string& name : {step_file_name(*step), fmt::format("checkpoint-{}", *step)}) {
      const Path file = resolve_step(fs, path / name);
      if (CKPT_TRY(fs.entry(file)) != Entry::none) return open_source(fs, file, options);
    }
    if (CKPT_TRY(fs.entry(path / foreign::llmc_model_name(*step))) != Entry::none) {
      return open_source(fs, path / foreign::llmc_marker_name(*step), options);
    }
  }
  return open_source(fs, path, options);
}

Status examine_start(const TrainRequest& request, const Work& work, Settings& settings) {
  const Source& source = *settings.source;
  const Catalog& catalog = source.catalog();
  std::vector<Digest> pieces(catalog.piece_count());
  const HealthCheck and_digest = [&](const Catalog& whole, const Piece& piece, std::span<const std::byte> bytes) {
    if (bears_on_training(whole.storage_of(piece.field))) pieces[piece.index] = digest_of(bytes);
    return check_health(whole, piece, bytes);
  };
  // The newest usable step of a run was examined when it was chosen.
  const bool chosen = source.path() != start_path(settings.flags) && !parse_stamp(settings.flags.began_with).step;
  const auto* reader = chosen ? dynamic_cast<const Reader*>(&source) : nullptr;
  for (std::uint64_t index = 0; reader != nullptr && index < pieces.size(); ++index) {
    if (bears_on_training(catalog.storage_of(catalog.piece(index).field))) pieces[index] = reader->piece_digest(index);
  }
  if (reader == nullptr) CKPT_TRY(examine(source, and_digest, work).and_then(&Examination::verdict));
  std::erase(pieces, Digest{});
  Hasher hasher;
  hasher.add(std::as_bytes(std::span(pieces))).add(bytes_of(flag_text(config_value(settings.import->config))));

  const Path path = start_path(settings.flags);
  const bool one_of_several = source.path() != path || source.format() == "llmc";
  const Stamp now{one_of_several ? catalog.manifest().step : std::nullopt, digest_text(hasher.digest())};
  const Stamp before = parse_stamp(std::exchange(settings.flags.began_with, now.text()));
  if (before.digest.empty() || before.digest == now.digest) return {};
  const std::string what = before.step ? say("step {} of {}", *before.step, path.native()) : printable(path.native());
  if (request.allow_change) {
    settings.tell("changed", say("The run began with {}, which is no longer as it was. It begins again, with {}.", what,
                                 source.path()));
    return {};
  }
  return at(request.out.native(),
            fail(Code::DataChanged,
                 "this run began with {}, which has changed or gone since, and it has no step of its own yet. Put that "
                 "back, or add --allow-change to begin with what is there now. Nothing was changed.",
                 what));
}

}  // namespace ckpt
