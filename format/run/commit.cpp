#include "format/run/commit.h"

#include "format/io/upload.h"
#include "format/run/assembler.h"
#include "format/run/replicas.h"
#include "format/run/shared_file.h"

namespace ckpt {
namespace {

// A rank's writer, with the assembler that feeds it.
class ShardWriter {
 public:
  ShardWriter(Ranks& ranks, const Shard& shard, const Work& work)
      : ranks_(ranks), shard_(shard), work_(work), assembler_(ranks, shard) {}

  Status prepare(const HealthCheck& check) {
    const auto read = [this](const Piece& piece, std::span<std::byte> out) { return assembler_.read(piece, out); };
    writer_ = CKPT_TRY(agree(ranks_, Writer::make(shard_.catalog(), read, check, work_)));
    return shared() ? compare_replicas(ranks_, shard_, work_) : Status();
  }

  Status hash(const HealthCheck& check) {
    CKPT_TRY(prepare(check));
    return write([](std::uint64_t, std::span<const std::byte>) { return Status(); });
  }

  [[nodiscard]] bool shared() const { return shard_.schedule() != nullptr; }
  [[nodiscard]] Writer& writer() const { return *writer_; }

  Status write(const Writer::Put& put) { return assembler_.write(*writer_, put, work_); }

  Status write_together(std::unique_ptr<File> file) {
    SharedFile shared_file(ranks_, std::move(file), shard_.catalog(), writer_->frame(), assembler_.owned());
    CKPT_TRY(write([&](std::uint64_t offset, auto bytes) { return shared_file.put(offset, bytes); }));
    return shared_file.finish();
  }

  // Returns the upload's ID, which the leader does not give.
  Result<std::string> share(Upload& upload, const std::optional<std::string>& id) {
    std::vector<std::uint64_t> starts;
    for (const Stripe& stripe : shard_.schedule()->stripes) {
      starts.push_back(starts.empty() ? 0 : writer_->frame().payload + shard_.catalog().start_of(stripe.first_piece));
    }
    if (starts.empty()) return fail(Code::BadUsage, "the shard was planned for a disk, and cannot be uploaded.");
    return upload.share(std::move(starts), writer_->frame().file_bytes, id);
  }

  // Afterwards the leader's has all parts but its last.
  Status upload_together(Upload& upload) {
    CKPT_TRY(write([&](std::uint64_t offset, auto bytes) { return write_all(upload, offset, bytes); }));
    CKPT_TRY(agree(ranks_, upload.sync()));
    std::string message;
    for (const UploadedPart& part : std::exchange(upload.parts(), {})) {
      pack(message, part.number);
      pack_text(message, part.etag);
      pack_text(message, part.checksum);
    }
    message = CKPT_TRY(reduce(ranks_, std::move(message)));
    for (std::string_view rest = message; !rest.empty();) {
      UploadedPart& part = upload.parts().emplace_back(UploadedPart{unpack<unsigned>(rest)});
      part.etag = unpack_text(rest);
      part.checksum = unpack_text(rest);
    }
    return {};
  }

  // With the findings of all ranks.
  Result<Written> outcome() {
    Written written = writer_->outcome();
    written.buffer_warnings = CKPT_TRY(all_gather(ranks_, std::move(written.buffer_warnings)));
    const std::vector<Error> unhealthy =
        CKPT_TRY(all_gather(ranks_, written.unhealthy ? std::vector{*written.unhealthy} : std::vector<Error>()));
    if (!unhealthy.empty()) written.unhealthy = unhealthy.front();
    return written;
  }

 private:
  Ranks& ranks_;
  const Shard& shard_;
  const Work& work_;
  Assembler assembler_;
  std::unique_ptr<Writer> writer_;
};

class Commit {
 public:
  Commit(FileSystem& fs, const Path& path, ShardWriter& mine, Ranks& ranks)
      : fs_(fs), path_(path), mine_(mine), ranks_(ranks) {}

  // The folder is left unsynced.
  Result<Written> attempt(const Approval& approve) {
    Result<Written> written = write(approve);
    if (pending_ && !written && !mine_.shared()) mine_.writer().salvage_from(pending_->abandon());
    pending_.reset();
    if (!written && Path(written.error().path).filename() == temporary_) written.error().path = path_;
    return written;
  }

 private:
  Result<Written> write(const Approval& approve) {
    CKPT_TRY(agree(ranks_, ranks_.leads() ? begin() : Status()));
    temporary_ = CKPT_TRY(broadcast(ranks_, temporary_));
    CKPT_TRY(!mine_.shared() ? write_whole() : is_url(path_) ? upload_shard() : write_shard());
    Written written = CKPT_TRY(mine_.outcome());
    CKPT_TRY(agree(ranks_, ranks_.leads() ? end(written, approve) : Status()));
    return written;
  }

  Status begin() {
    const Access access = mine_.shared() ? Access::create : Access::create_uncached;
    pending_.emplace(CKPT_TRY(PendingFile::create(fs_, path_, access)));
    temporary_ = pending_->file().path().filename();
    if (mine_.shared() && is_url(path_)) temporary_ = CKPT_TRY(mine_.share(*pending_->upload(), std::nullopt));
    CKPT_TRY(mine_.writer().begin(pending_->file()));
    return mine_.shared() ? pending_->file().sync() : Status();
  }

  Status write_whole() {
    return mine_.write([&](std::uint64_t offset, auto bytes) { return write_all(pending_->file(), offset, bytes); });
  }

  Status write_shard() {
    Result<std::unique_ptr<File>> file = fs_.open(folder_of(path_) / temporary_, Access::join_uncached);
    return mine_.write_together(CKPT_TRY(agree(ranks_, std::move(file).map_error(not_shared))));
  }

  Status upload_shard() {
    const auto join = [&]() -> Status {
      pending_.emplace(CKPT_TRY(PendingFile::create(fs_, path_)));
      return mine_.share(*pending_->upload(), temporary_).map([](const std::string&) {});
    };
    CKPT_TRY(agree(ranks_, ranks_.leads() ? Status() : join()));
    Status uploaded = mine_.upload_together(*pending_->upload());
    if (uploaded) return {};
    // The leader aborts the upload only once no other rank's part can land.
    if (!ranks_.leads()) pending_.reset();
    std::ignore = agree(ranks_, Status());
    return uploaded;
  }

  Status end(Written& written, const Approval& approve) {
    CKPT_TRY(mine_.writer().end(pending_->file()));
    if (approve) CKPT_TRY(approve(written));
    return pending_->publish();
  }

  FileSystem& fs_;
  const Path& path_;
  ShardWriter& mine_;
  Ranks& ranks_;
  std::optional<PendingFile> pending_;  // the leader's, and each rank's of an upload
  std::string temporary_;               // its name, or the upload's ID
};

}  // namespace

Result<Written> write_checkpoint(FileSystem& fs, const Path& path, const Shard& shard, const HealthCheck& check,
                                 const Work& work, const Retry& retry, const Approval& approve, Ranks& ranks) {
  ShardWriter mine(ranks, shard, work);
  CKPT_TRY(at(path.native(), mine.prepare(check)));
  Commit commit(fs, path, mine, ranks);
  const Retry as_the_leader_says = [&](const Error& error, int attempt) {
    const bool again = ranks.leads() && ranks.connected() && !is_url(path) && retry && retry(error, attempt);
    return broadcast(ranks, again ? "again" : "") == "again";
  };
  Written written =
      CKPT_TRY(at(path.native(), with_retries(as_the_leader_says, [&] { return commit.attempt(approve); })));
  CKPT_TRY(
      agree(ranks, ranks.leads() ? with_retries(retry, [&] { return fs.sync_folder(folder_of(path)); }) : Status()));
  return written;
}

Result<Written> hash_checkpoint(const Shard& shard, const HealthCheck& check, const Work& work, Ranks& ranks) {
  ShardWriter mine(ranks, shard, work);
  CKPT_TRY(mine.hash(check));
  return mine.outcome();
}

Result<std::vector<Digest>> field_digests(const Shard& shard, const Work& work, Ranks& ranks) {
  const HealthCheck no_check;
  ShardWriter mine(ranks, shard, work);
  CKPT_TRY(mine.hash(no_check));
  const Catalog& catalog = shard.catalog();
  std::vector<Digest> digests(catalog.layout().fields().size());
  std::string message;
  for (std::size_t field = 0; ranks.leads() && field < digests.size(); ++field) {
    const std::uint64_t first = catalog.first_piece(field);
    pack(message,
         digest_of(std::as_bytes(mine.writer().table().subspan(first, catalog.first_piece(field + 1) - first))));
  }
  message = CKPT_TRY(broadcast(ranks, std::move(message)));
  std::string_view rest = message;
  for (Digest& digest : digests) digest = unpack<Digest>(rest);
  return digests;
}

std::optional<Error> as_the_leader_found(Ranks& ranks, std::optional<Error> unhealthy) {
  const auto all = all_gather(ranks, ranks.leads() && unhealthy ? std::vector{*unhealthy} : std::vector<Error>());
  if (!all) return unhealthy;
  return all->empty() ? std::nullopt : std::optional(all->front());
}

Error not_shared(Error error) {
  if (error.code != Code::NotFound) return error;
  error.code = Code::UnfitFileSystem;
  error.message += " Rank 0 sees this file: it must be on a file system that all ranks share.";
  return error;
}

}  // namespace ckpt
