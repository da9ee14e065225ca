#include "format/run/head_writer.h"

#include <algorithm>

#include "format/io/files.h"
#include "format/io/temporary.h"

namespace ckpt {
namespace {

constexpr int kMostConflicts = 100;

Failure contended(const Path& folder) {
  return at(folder.native(), fail(Code::Locked, "others keep changing the run's head. Stop them, and try again."));
}

}  // namespace

Status check_head_is_not_lost(FileSystem& fs, const Path& folder) {
  const Entry entry = CKPT_TRY(fs.entry(folder));
  if (entry == Entry::file)
    return at(folder.native(), fail(Code::AlreadyExists, "this is an object; a run needs a prefix."));
  if (entry == Entry::none) return {};
  for (const std::string& name : fs.list(folder).value_or(std::vector<std::string>())) {
    if (name == kRunHeadName || (step_named(name).files.empty() && !is_object_name(name))) continue;
    if (CKPT_TRY(read_run_head(fs, folder))) return {};  // perhaps another writer has just begun
    return at(folder.native(),
              fail(Code::AlreadyExists,
                   "this has {} but no {}, so a run would begin anew. If it is a run's folder that was uploaded as it "
                   "is, `ckpt copy` it to another prefix, and go on there.",
                   name, kRunHeadName));
  }
  return {};
}

Result<HeadWriter> HeadWriter::take_over(FileSystem& fs, const Path& folder) {
  HeadWriter self(fs, folder, CKPT_TRY(fs.store_of(folder)));
  self.writer_ = random_hex();
  for (int conflicts = 0; conflicts < kMostConflicts; ++conflicts) {
    const std::optional<RunHead> found = CKPT_TRY(read_run_head(fs, folder));
    if (!found) CKPT_TRY(check_head_is_not_lost(fs, folder));
    RunHead next = found.value_or(RunHead{.run = random_hex()});
    if (next.writer != self.writer_) {  // or else only the reply was lost
      next.writer = self.writer_;
      next.swap = 0;
      ++next.generation;
      if (!CKPT_TRY(self.put(next, next.etag))) continue;
    }
    self.head_ = std::move(next);
    CKPT_TRY(self.check_conditions());
    return self;
  }
  return contended(folder);
}

Result<HeadWriter> HeadWriter::visit(FileSystem& fs, const Path& folder) {
  HeadWriter self(fs, folder, CKPT_TRY(fs.store_of(folder)));
  if (!self.store_)
    return at(folder.native(), fail(Code::BadUsage, "this is a bucket's run. Name it as s3://BUCKET/KEY."));
  CKPT_TRY(self.read_again());
  return self;
}

// False if the condition has failed. An earlier attempt of the same request may be the cause.
Result<bool> HeadWriter::put(RunHead& next, const std::string& etag) {
  ++next.counter;
  const std::string text = encode_run_head(next);
  Result<StoreReply> reply = store_->send(
      {.kind = StoreRequest::Kind::put, .path = folder_ / kRunHeadName, .body = bytes_of(text), .etag = etag});
  if (reply) next.etag = reply->etag;
  if (reply || reply.error().code == Code::AlreadyExists) return reply.has_value();
  if (reply.error().code == Code::NotFound) reply.error().message = "the run's head has been deleted.";
  if (reply.error().code == Code::UnfitFileSystem) reply.error().message += " A run needs conditional writes.";
  return Failure(reply.error());
}

Status HeadWriter::check_conditions() {
  for (const char* wrong : {"", "\"00000000000000000000000000000000\""}) {
    RunHead same = head_;
    if (!CKPT_TRY(put(same, wrong))) continue;
    return at(folder_.native(),
              fail(Code::UnfitFileSystem,
                   "the store ignores {}, so nothing could keep two writers apart. Keep the run in a folder, and only "
                   "single checkpoints here.",
                   *wrong == '\0' ? "If-None-Match" : "If-Match"));
  }
  return {};
}

Status HeadWriter::read_again() {
  std::optional<RunHead> found = CKPT_TRY(read_run_head(fs_, folder_));
  if (!found) return at(folder_.native(), fail(Code::NotFound, "the run's head has been deleted."));
  head_ = std::move(*found);
  return {};
}

Failure HeadWriter::superseded() const {
  return at(folder_.native(), fail(Code::Locked, "another writer has taken this run over, so this one must stop."));
}

Status HeadWriter::swap(const Change& change) {
  const bool owns = !writer_.empty();
  const std::uint64_t number = ++swaps_;
  for (int conflicts = 0; conflicts < kMostConflicts; ++conflicts) {
    if (owns && head_.writer != writer_) return superseded();
    RunHead next = head_;
    CKPT_TRY(change(next));
    if (owns) next.swap = number;
    std::set<std::string> before = head_.names();
    if (CKPT_TRY(put(next, head_.etag))) {
      head_ = std::move(next);
    } else {
      CKPT_TRY(read_again());
      if (!owns || head_.writer != writer_ || head_.swap != number) continue;
    }
    std::ranges::set_difference(before, head_.names(), std::inserter(unlisted_, unlisted_.end()));
    return {};
  }
  return contended(folder_);
}

Status HeadWriter::delete_unlisted() {
  for (; !unlisted_.empty(); unlisted_.erase(unlisted_.begin())) {
    if (Status gone = fs_.remove(folder_ / *unlisted_.begin()); !gone && gone.error().code != Code::NotFound)
      return gone;
  }
  return {};
}

}  // namespace ckpt
