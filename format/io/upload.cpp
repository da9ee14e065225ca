#include "format/io/upload.h"

#include <algorithm>
#include <array>

#include "format/base/parallel.h"
#include "format/io/temporary.h"

namespace ckpt {
namespace {

constexpr std::uint64_t kMostSendingBytes = 256 << 20;

std::vector<std::uint64_t> equal_starts(std::uint64_t bytes, std::uint64_t part_bytes) {
  std::vector<std::uint64_t> starts{0};
  while (bytes - starts.back() > part_bytes) starts.push_back(starts.back() + part_bytes);
  return starts;
}

}  // namespace

std::uint64_t part_bytes_for(std::uint64_t bytes, std::uint64_t least) {
  return std::max(least, bytes / kMostParts + (bytes % kMostParts != 0 ? 1 : 0));
}

Upload::Upload(std::shared_ptr<ObjectStore> store, Path path)
    : store_(std::move(store)), path_(std::move(path)), tag_(random_hex()) {
  const std::uint64_t most = kMostParts * store_->settings.part_bytes;
  std::ignore = cut(equal_starts(most, store_->settings.part_bytes), most);
  has_size_ = false;
}

Upload::~Upload() {
  given_up_ = true;
  senders_.clear();
  if (!is_ours_) return;
  const Interruptible even_after_a_signal({});
  std::ignore = store_->send({.kind = StoreRequest::Kind::abort_upload, .path = path_, .upload = id_, .attempts = 2});
}

Status Upload::cut(std::vector<std::uint64_t> starts, std::uint64_t bytes) {
  borders_ = std::move(starts);
  borders_.push_back(bytes);
  has_size_ = true;
  largest_ = 0;
  for (std::size_t index = 1; index < borders_.size(); ++index) {
    largest_ = std::max(largest_, borders_[index] - borders_[index - 1]);
  }
  if (largest_ <= kMostPartBytes) return {};
  return at(path_.native(), fail(Code::DiskFull, "this has {}, and the largest object has {}.", human_bytes(bytes),
                                 human_bytes(kMostParts * kMostPartBytes)));
}

Status Upload::resize(std::uint64_t bytes) {
  return has_size_ ? Status() : cut(equal_starts(bytes, part_bytes_for(bytes, store_->settings.part_bytes)), bytes);
}

Result<std::string> Upload::share(std::vector<std::uint64_t> starts, std::uint64_t bytes,
                                  const std::optional<std::string>& id) {
  CKPT_TRY(cut(std::move(starts), bytes));
  id_ = id.value_or("");
  if (borders_.size() > 2) CKPT_TRY(begin());
  return id_;
}

Result<std::uint64_t> Upload::size() {
  const std::lock_guard lock(mutex_);
  return has_size_ ? borders_.back() : end_;
}

Result<std::size_t> Upload::read_some(std::uint64_t, std::span<std::byte>) {
  return at(path_.native(), fail(Code::UnfitFileSystem, "an upload cannot be read until it is complete."));
}

Status Upload::begin() {
  const std::lock_guard lock(beginning_);
  if (!id_.empty()) return {};
  const StoreReply begun =
      CKPT_TRY(store_->send({.kind = StoreRequest::Kind::begin_upload, .path = path_, .upload = tag_}));
  id_ = begun.upload;
  is_ours_ = true;
  has_twins_ = begun.attempts > 1;
  return Interruptible::poll();  // the reply is awaited even after an interruption
}

Result<std::size_t> Upload::write_some(std::uint64_t offset, std::span<const std::byte> bytes) {
  if (offset >= borders_.back()) {
    return at(path_.native(), fail(Code::DiskFull, "this upload ends at {}.", human_bytes(borders_.back())));
  }
  const std::size_t index = std::ranges::upper_bound(borders_, offset) - borders_.begin() - 1;
  bytes = bytes.first(std::min<std::uint64_t>(bytes.size(), borders_[index + 1] - offset));
  std::unique_lock lock(mutex_);
  CKPT_TRY(outcome_);
  OpenPart& part = open_[index];
  if (!part.buffer) part.buffer = pool_.take(largest_);
  lock.unlock();
  std::ranges::copy(bytes, part.buffer.get() + (offset - borders_[index]));
  lock.lock();
  end_ = std::max(end_, offset + bytes.size());
  part.written += bytes.size();
  if (part.written < borders_[index + 1] - borders_[index] || borders_.size() == 2) return bytes.size();
  const OpenPart whole = std::move(open_.extract(index).mapped());
  lock.unlock();
  return send_part(index, whole).map([&] { return bytes.size(); });
}

Status Upload::send_part(std::size_t index, const OpenPart& part) {
  if (Status begun = begin(); !begun) {
    const std::lock_guard lock(mutex_);
    return outcome_ = begun;
  }
  const std::uint64_t most =
      std::min<std::uint64_t>(std::max<std::uint64_t>(kMostSendingBytes / largest_, 2), store_->settings.parts_at_once);
  CKPT_TRY(Interruptible::wait([&](std::chrono::milliseconds patience) {
    std::unique_lock lock(mutex_);
    const bool has_room = part_ended_.wait_for(lock, patience, [&] { return sending_ < most || !outcome_; });
    sending_ += has_room && outcome_ ? 1 : 0;
    return has_room;
  }));
  const std::lock_guard lock(mutex_);
  CKPT_TRY(outcome_);
  senders_.remove_if(
      [](const auto& one) { return one.wait_for(std::chrono::seconds(0)) == std::future_status::ready; });
  senders_.push_back(
      std::async(std::launch::async, [this, number = static_cast<unsigned>(index + 1), held = part]() mutable {
        const Interruptible scope(until_set(given_up_));
        const Result<StoreReply> reply = store_->send({.kind = StoreRequest::Kind::put_part,
                                                       .path = path_,
                                                       .body = {held.buffer.get(), held.written},
                                                       .upload = id_,
                                                       .part = number});
        held.buffer.reset();
        if (reply) progress_.add(path_, held.written, size().value_or(0));
        const std::lock_guard ended(mutex_);
        if (reply) parts_.push_back({number, reply->etag, reply->checksum});
        if (!reply && outcome_) outcome_ = Failure(reply.error());
        --sending_;
        part_ended_.notify_all();
      }));
  return {};
}

Status Upload::sync() {
  CKPT_TRY(Interruptible::wait([&](std::chrono::milliseconds patience) {
    std::unique_lock lock(mutex_);
    return part_ended_.wait_for(lock, patience, [&] { return sending_ == 0 || !outcome_; });
  }));
  const std::lock_guard lock(mutex_);
  return outcome_;
}

Status Upload::close() {
  const std::uint64_t bytes = size().value();
  const std::size_t count = std::max<std::size_t>(std::ranges::lower_bound(borders_, bytes) - borders_.begin(), 1);
  const Failure gaps = at(path_.native(), fail(Code::IoError, "some bytes of the object were never written."));
  CKPT_TRY(sync());
  if (open_.size() > 1) return gaps;
  const auto [index, last] =
      open_.empty() ? std::pair(count - 1, OpenPart()) : std::pair<std::size_t, OpenPart>(*open_.begin());
  if ((id_.empty() || last.buffer) && (index != count - 1 || last.written != bytes - borders_[index])) return gaps;
  if (id_.empty() && count == 1) {
    return store_->send({.kind = StoreRequest::Kind::put, .path = path_, .body = {last.buffer.get(), last.written}})
        .map([](const StoreReply&) {});
  }
  if (last.buffer) CKPT_TRY(send_part(index, last));
  CKPT_TRY(sync());
  if (parts_.size() != count) return gaps;
  CKPT_TRY(complete());
  is_ours_ = false;
  std::ignore = store_->abort_uploads(
      path_, [&](const UnfinishedUpload& other) { return other.name.empty() && (has_twins_ || is_abandoned(other)); });
  return {};
}

// After a lost reply the upload is gone, and the tag tells whether that is because it has become the object.
Status Upload::complete() {
  std::ranges::sort(parts_, {}, &UploadedPart::number);
  const Result<StoreReply> completed =
      store_->send({.kind = StoreRequest::Kind::complete_upload, .path = path_, .upload = id_, .parts = parts_});
  if (completed) return {};
  if (completed.error().code == Code::NotFound) {
    std::array<std::byte, 1> first{};
    const Result<StoreReply> object = store_->send({StoreRequest::Kind::get, path_, 0, first});
    if (object && object->upload == tag_) return {};
  }
  return Failure(completed.error());
}

}  // namespace ckpt
