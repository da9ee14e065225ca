#include "format/file/writer.h"

#include <algorithm>
#include <mutex>

#include "format/base/value_access.h"
#include "format/file/buffers.h"
#include "format/file/limits.h"
#include "format/file/metadata.h"
#include "format/io/files.h"

namespace ckpt {
namespace {

// Neighbouring pieces and their padding go out in one write of up to this size.
constexpr std::uint64_t kBatchBytes = 4 * kPieceBytes;

// A writing thread mostly waits for the disk, so a few keep it busy even on one CPU, and more only cost memory.
constexpr unsigned kMinWriters = 2;
constexpr unsigned kMaxWriters = 16;

std::uint32_t features_of(const Manifest& manifest) {
  const Origin origin = origin_of(manifest);
  const auto has_members = [](const Optimizer& optimizer) {
    return std::ranges::any_of(optimizer.groups, [](const Group& group) { return !group.members.empty(); });
  };
  if (origin == Origin::tree && std::ranges::any_of(manifest.optimizers, has_members)) return kPairedTreeFeature;
  const auto is_accelerates = [](const Value::Pair& file) {
    const std::string name = key_text(file.key);
    return !file.value[kModuleKey].is_null() || (name.ends_with(".bin") && !optimizer_in_file(name).empty());
  };
  const auto* files = origin == Origin::hf ? manifest.metadata[kHfKey].as<Value::Map>() : nullptr;
  if (files != nullptr && std::ranges::any_of(*files, is_accelerates)) return kAccelerateFeature;
  if (origin != Origin::trainer) return 0;
  const Value& trainer = manifest.metadata["trainer"];
  const bool usual = trainer["padding"].is_null() && trainer["unfused"].is_null();
  const bool scaled = !manifest.metadata["model"]["rope_scaling"].is_null();
  return (usual ? 0 : kTrainerArithmeticFeature) | (scaled ? kRotaryScalingFeature : 0) |
         (trainer["precision"].is_null() ? 0 : kTrainerPrecisionFeature);
}

}  // namespace

Writer::Writer(const Catalog& catalog, Read read, const HealthCheck& check, const Work& work)
    : catalog_(catalog),
      read_(std::move(read)),
      check_(check),
      work_{std::clamp(work.threads, kMinWriters, kMaxWriters), work.poll},
      stages_(work_.threads) {}

Result<std::unique_ptr<Writer>> Writer::make(const Catalog& catalog, Read read, const HealthCheck& check,
                                             const Work& work) {
  std::unique_ptr<Writer> writer(new Writer(catalog, std::move(read), check, work));
  const std::string manifest = encode_manifest(catalog.manifest());
  writer->frame_ = CKPT_TRY(Frame::derive(manifest.size(), catalog));
  LimitScanner limits;
  limits.add(manifest);
  CKPT_TRY(limits.verdict());

  Header header{
      .version = kVersion, .required_features = features_of(catalog.manifest()), .manifest_bytes = manifest.size()};
  std::ranges::copy(kMagic, header.magic.begin());
  writer->header_digest_ = header.digest = Hasher().add(header.covered()).add(bytes_of(manifest)).digest();
  writer->head_.assign(reinterpret_cast<const char*>(&header), sizeof header);
  writer->head_.append(manifest).resize(writer->frame_.payload);
  writer->table_.resize(catalog.piece_count());
  writer->hashed_.resize(catalog.piece_count());
  return writer;
}

Written Writer::outcome() const {
  std::vector<Error> warnings;
  for (const auto& [field, first] : warnings_) warnings.push_back(first.error);
  return {frame_.file_bytes, root_digest(header_digest_, table_),
          unhealthy_ ? std::optional(unhealthy_->error) : std::nullopt, buffer_warnings(catalog_, std::move(warnings))};
}

Status Writer::begin(File& file) const {
  if (failed_files_.empty()) CKPT_TRY(file.resize(frame_.file_bytes));
  return write_all(file, 0, bytes_of(head_));
}

Status Writer::end(File& file) const {
  CKPT_TRY(write_all(file, frame_.table, std::as_bytes(std::span(table_))));
  return write_all(file, frame_.trailer, root_digest(header_digest_, table_));
}

void Writer::salvage_from(std::unique_ptr<File> failed) {
  if (failed && std::ranges::count(hashed_, 1) != 0) failed_files_.push_back(std::move(failed));
}

Status Writer::write_pieces(const Put& put, std::span<const std::uint64_t> pieces) {
  struct Batch {
    std::uint64_t first, end;
  };
  std::vector<Batch> batches;
  for (const std::uint64_t index : pieces) {
    const bool joins = !batches.empty() && batches.back().end == index &&
                       catalog_.start_of(index + 1) - catalog_.start_of(batches.back().first) <= kBatchBytes;
    if (!joins) batches.push_back({index, index});
    ++batches.back().end;
  }
  const std::uint64_t stage_bytes = std::min(kBatchBytes, catalog_.layout().extent()) + kBlockBytes;
  // A file can give up room only at its end, so a retry goes backwards, a batch at a time.
  if (!failed_files_.empty()) std::ranges::reverse(batches);
  const Work work{failed_files_.empty() ? work_.threads : 1, work_.poll};
  return parallel_for(batches.size(), work, [&](std::uint64_t batch, unsigned worker) -> Status {
    if (stages_[worker].bytes().empty()) stages_[worker] = CKPT_TRY(Arena::allocate(stage_bytes));
    return write_batch(put, batches[batch].first, batches[batch].end, stages_[worker].bytes());
  });
}

Status Writer::write_batch(const Put& put, std::uint64_t first, std::uint64_t end, std::span<std::byte> stage) {
  const std::uint64_t begin = catalog_.start_of(first);
  const std::span<std::byte> batch = stage.subspan(begin % kBlockBytes, catalog_.start_of(end) - begin);
  for (std::uint64_t index = first; index < end; ++index) {
    const Piece piece = catalog_.piece(index);
    const std::uint64_t start = catalog_.start_of(index);
    const std::span<std::byte> padded = batch.subspan(start - begin, catalog_.start_of(index + 1) - start);
    CKPT_TRY(fetch(piece, padded.first(piece.bytes)));
    std::ranges::fill(padded.subspan(piece.bytes), std::byte{0});
  }
  for (const std::unique_ptr<File>& failed : failed_files_) {
    if (failed->size().value_or(0) > frame_.payload + begin) std::ignore = failed->resize(frame_.payload + begin);
  }
  Status written = put(frame_.payload + begin, batch);
  if (!written) {
    const std::lock_guard lock(mutex_);
    for (std::uint64_t index = first; index < end; ++index) {
      const auto bytes = batch.subspan(catalog_.start_of(index) - begin, catalog_.piece(index).bytes);
      unwritten_[index].assign(bytes.begin(), bytes.end());
    }
  }
  return written;
}

Status Writer::fetch(const Piece& piece, std::span<std::byte> bytes) {
  if (hashed_[piece.index] != 0 && salvage(piece, bytes)) return {};
  CKPT_TRY(read_(piece, bytes));
  table_[piece.index] = digest_of(bytes);
  hashed_[piece.index] = 1;
  judge(piece, bytes);
  return {};
}

// A file whose write or sync failed may hold anything, so only a piece's digest decides.
bool Writer::salvage(const Piece& piece, std::span<std::byte> bytes) {
  for (const std::unique_ptr<File>& file : failed_files_) {
    if (read_exact(*file, frame_.payload + catalog_.start_of(piece.index), bytes) &&
        digest_of(bytes) == table_[piece.index]) {
      return true;
    }
  }
  const std::lock_guard lock(mutex_);
  const auto kept = unwritten_.find(piece.index);
  if (kept == unwritten_.end()) return false;
  std::ranges::copy(kept->second, bytes.begin());
  return true;
}

void Writer::judge(const Piece& piece, std::span<const std::byte> bytes) {
  std::optional<Finding> finding = check_ ? check_(catalog_, piece, bytes) : std::nullopt;
  if (!finding) return;
  const std::lock_guard lock(mutex_);
  const PieceFinding found{piece.index, std::move(finding->error)};
  if (finding->warning) {
    PieceFinding& first = warnings_.try_emplace(piece.field, found).first->second;
    if (found.piece < first.piece) first = found;
  } else if (!unhealthy_ || found.piece < unhealthy_->piece) {
    unhealthy_ = found;
  }
}

}  // namespace ckpt
