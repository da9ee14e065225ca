#include "format/file/writer.h"

#include <algorithm>
#include <map>
#include <mutex>

#include "format/file/frame.h"
#include "format/file/limits.h"

namespace ckpt {
namespace {

// Neighbouring pieces and their padding go out in one write of up to this size.
constexpr std::uint64_t kBatchBytes = 4 * kPieceBytes;

// A writing thread mostly waits for the disk, so a few keep it busy even on one CPU, and more only cost memory.
constexpr unsigned kMinWriters = 2;
constexpr unsigned kMaxWriters = 16;

class Writer {
 public:
  Writer(const Source& source, const HealthCheck& check, const Work& work)
      : source_(source),
        catalog_(source.catalog()),
        check_(check),
        work_{std::clamp(work.threads, kMinWriters, kMaxWriters), work.poll},
        table_(catalog_.piece_count()),
        hashed_(catalog_.piece_count()) {}

  // A null file is only hashed.
  Result<Written> write(File* file) {
    file_ = file;
    const Digest header_digest = CKPT_TRY(write_head());
    CKPT_TRY(write_payload());
    const Digest root = root_digest(header_digest, table_);
    CKPT_TRY(put(frame_.table, std::as_bytes(std::span(table_))));
    CKPT_TRY(put(frame_.trailer, root));
    return Written{frame_.file_bytes, root, unhealthy_};
  }

  Result<Written> attempt(FileSystem& fs, const Path& path) {
    PendingFile pending = CKPT_TRY(PendingFile::create(fs, path, Access::create_uncached));
    const Path temporary = pending.file().path();
    Result<Written> written = write(&pending.file()).and_then([&](const Written& done) {
      return pending.commit().map([&] { return done; });
    });
    if (written) return written;
    if (std::ranges::count(hashed_, 1) != 0) {
      for (const Path& name : {temporary, path}) {
        if (auto remains = fs.open(name, Access::read)) failed_files_.push_back(std::move(*remains));
      }
    }
    if (written.error().path == temporary) written.error().path = path;  // the name that the user knows
    return written;
  }

 private:
  Status put(std::uint64_t offset, std::span<const std::byte> bytes) {
    return file_ != nullptr ? write_all(*file_, offset, bytes) : Status();
  }

  Result<Digest> write_head() {
    const std::string manifest = encode_manifest(catalog_.manifest());
    frame_ = CKPT_TRY(Frame::derive(manifest.size(), catalog_));
    LimitScanner limits;
    limits.add(manifest);
    CKPT_TRY(limits.verdict());

    Header header{.version = kVersion, .required_features = 0, .manifest_bytes = manifest.size()};
    std::ranges::copy(kMagic, header.magic.begin());
    header.digest = Hasher().add(header.covered()).add(bytes_of(manifest)).digest();
    std::string head(reinterpret_cast<const char*>(&header), sizeof header);
    head.append(manifest).resize(frame_.payload);
    if (file_ != nullptr) CKPT_TRY(file_->resize(frame_.file_bytes));
    CKPT_TRY(put(0, bytes_of(head)));
    return header.digest;
  }

  // Where a piece starts in the payload; past the last piece, where the payload ends.
  [[nodiscard]] std::uint64_t start_of(std::uint64_t index) const {
    if (index == catalog_.piece_count()) return catalog_.layout().extent();
    const Piece piece = catalog_.piece(index);
    return catalog_.field(piece.field).offset + piece.start;
  }

  Status write_payload() {
    std::vector<std::uint64_t> cuts{0};
    for (std::uint64_t index = 1; index <= catalog_.piece_count(); ++index) {
      if (index == catalog_.piece_count() || start_of(index + 1) - start_of(cuts.back()) > kBatchBytes) {
        cuts.push_back(index);
      }
    }
    const std::uint64_t stage_bytes = std::min(kBatchBytes, catalog_.layout().extent()) + kBlockBytes;
    std::vector<Arena> stages(work_.threads);
    return parallel_for(cuts.size() - 1, work_, [&](std::uint64_t batch, unsigned worker) -> Status {
      if (stages[worker].bytes().empty()) stages[worker] = CKPT_TRY(Arena::allocate(stage_bytes));
      return write_batch(cuts[batch], cuts[batch + 1], stages[worker].bytes());
    });
  }

  Status write_batch(std::uint64_t first, std::uint64_t end, std::span<std::byte> stage) {
    const std::uint64_t begin = start_of(first);
    const std::span<std::byte> batch = stage.subspan(begin % kBlockBytes, start_of(end) - begin);
    for (std::uint64_t index = first; index < end; ++index) {
      const Piece piece = catalog_.piece(index);
      const std::uint64_t start = start_of(index);
      const std::span<std::byte> padded = batch.subspan(start - begin, start_of(index + 1) - start);
      CKPT_TRY(fetch(piece, padded.first(piece.bytes)));
      std::ranges::fill(padded.subspan(piece.bytes), std::byte{0});
    }
    Status written = put(frame_.payload + begin, batch);
    if (!written) {
      const std::lock_guard lock(mutex_);
      for (std::uint64_t index = first; index < end; ++index) {
        const auto bytes = batch.subspan(start_of(index) - begin, catalog_.piece(index).bytes);
        unwritten_[index].assign(bytes.begin(), bytes.end());
      }
    }
    return written;
  }

  Status fetch(const Piece& piece, std::span<std::byte> bytes) {
    if (hashed_[piece.index] != 0 && salvage(piece, bytes)) return {};
    CKPT_TRY(source_.read(piece, bytes));
    table_[piece.index] = digest_of(bytes);
    hashed_[piece.index] = 1;
    judge(piece, bytes);
    return {};
  }

  // A file whose write or sync failed may hold anything, so only a piece's digest decides.
  bool salvage(const Piece& piece, std::span<std::byte> bytes) {
    for (const std::unique_ptr<File>& file : failed_files_) {
      if (read_exact(*file, frame_.payload + start_of(piece.index), bytes) && digest_of(bytes) == table_[piece.index]) {
        return true;
      }
    }
    const std::lock_guard lock(mutex_);
    const auto kept = unwritten_.find(piece.index);
    if (kept == unwritten_.end()) return false;
    std::ranges::copy(kept->second, bytes.begin());
    return true;
  }

  void judge(const Piece& piece, std::span<const std::byte> bytes) {
    std::optional<Finding> finding = check_ ? check_(catalog_, piece, bytes) : std::nullopt;
    if (!finding || finding->warning) return;
    const std::lock_guard lock(mutex_);
    if (unhealthy_ && unhealthy_piece_ < piece.index) return;
    unhealthy_ = std::move(finding->error);
    unhealthy_piece_ = piece.index;
  }

  const Source& source_;
  const Catalog& catalog_;
  const HealthCheck& check_;
  Work work_;
  File* file_ = nullptr;
  Frame frame_{};
  std::vector<Digest> table_;
  std::vector<std::uint8_t> hashed_;  // by piece; bytes, since threads set neighbours
  std::vector<std::unique_ptr<File>> failed_files_;

  std::mutex mutex_;
  std::map<std::uint64_t, std::vector<std::byte>> unwritten_;  // the pieces of the writes that failed
  std::optional<Error> unhealthy_;
  std::uint64_t unhealthy_piece_ = 0;
};

}  // namespace

Result<Written> write_checkpoint(FileSystem& fs, const Path& path, const Source& source, const HealthCheck& check,
                                 const Work& work, const Retry& retry) {
  Writer writer(source, check, work);
  return at(path.native(), with_retries(retry, [&] { return writer.attempt(fs, path); }));
}

Result<Written> hash_checkpoint(const Source& source, const HealthCheck& check, const Work& work) {
  return Writer(source, check, work).write(nullptr);
}

}  // namespace ckpt
