#include "format/io/download.h"

#include <unistd.h>

#include <algorithm>
#include <future>
#include <map>

#include "format/base/parallel.h"
#include "format/io/buffer_pool.h"
#include "format/io/files.h"
#include "format/io/progress.h"

namespace ckpt {
namespace {

constexpr std::uint64_t kStartBytes = 256 << 10;
constexpr std::uint64_t kPaddingBytes = 4096;  // reads that are no further apart are neighbours
constexpr std::uint64_t kLeastRangeBytes = 1 << 20;
constexpr std::uint64_t kRangeBytes = 8 << 20;
constexpr std::uint64_t kMostAheadBytes = 12 * kRangeBytes;
constexpr std::size_t kMostRanges = 40;

using Fetch = std::function<Status(std::uint64_t offset, std::span<std::byte> out)>;

// Bytes that a thread of their own is fetching, or has fetched.
struct FetchedRange : Extent {
  FetchedRange(Extent extent, std::uint64_t place, BufferPool& pool, const Fetch& fetch)
      : Extent(extent), number(place), buffer(pool.take(kRangeBytes)) {
    done = std::async(std::launch::async, [this, &fetch] {
      const Interruptible scope(until_set(dropped));
      return fetch(begin, {buffer.get(), end - begin});
    });
  }
  FetchedRange(const FetchedRange&) = delete;
  ~FetchedRange() {
    dropped = true;
    done.wait();
  }

  std::uint64_t number;
  BufferPool::Buffer buffer;
  std::atomic<bool> dropped = false;
  std::shared_future<Status> done;
};

class ReadAhead {
 public:
  ReadAhead(std::uint64_t file_bytes, Fetch fetch) : file_bytes_(file_bytes), fetch_(std::move(fetch)) {}

  Status read(Extent tensor, std::uint64_t offset, std::span<std::byte> out) {
    Ranges dropped;
    for (const auto& range : plan(tensor, {offset, offset + out.size()}, dropped)) {
      const std::uint64_t before = std::max(range->begin, offset) - offset;
      CKPT_TRY(fetch_(offset, out.first(before)));
      offset += before;
      out = out.subspan(before);
      CKPT_TRY(Interruptible::wait([&](std::chrono::milliseconds patience) {
        return range->done.wait_for(patience) == std::future_status::ready;
      }));
      if (!range->done.get()) continue;
      const std::uint64_t count = std::min<std::uint64_t>(out.size(), range->end - offset);
      std::copy_n(range->buffer.get() + (offset - range->begin), count, out.data());
      offset += count;
      out = out.subspan(count);
    }
    return fetch_(offset, out);
  }

 private:
  using Ranges = std::vector<std::shared_ptr<FetchedRange>>;

  // The ranges that have some of the wanted bytes. Those that are dropped may take a moment to end.
  Ranges plan(Extent tensor, Extent wanted, Ranges& dropped) {
    const std::lock_guard lock(mutex_);
    const Extent stretch = note(wanted);
    Ranges found;
    for (auto range = ranges_.begin(); range != ranges_.end();) {
      const std::shared_ptr<FetchedRange>& one = range->second;
      if (one->begin < wanted.end && wanted.begin < one->end) found.push_back(one);
      const bool is_used_up = stretch.begin <= one->begin && one->end <= stretch.end;
      if (is_used_up) dropped.push_back(one);
      range = is_used_up ? ranges_.erase(range) : std::next(range);
    }
    fetch_after(stretch, tensor);
    while (ranges_.size() > kMostRanges) {
      const auto oldest = std::ranges::min_element(ranges_, {}, [](const auto& one) { return one.second->number; });
      dropped.push_back(ranges_.extract(oldest).mapped());
    }
    return found;
  }

  // Gives the stretch of neighbouring reads that this one belongs to. To read bytes again is to begin another pass.
  Extent note(Extent read) {
    Extent stretch = read;
    auto near = stretches_.upper_bound(read.end + kPaddingBytes);
    while (near != stretches_.begin() && std::prev(near)->second + kPaddingBytes >= read.begin) {
      const auto [begin, end] = *--near;
      if (end <= read.begin || begin >= read.end)
        stretch = {std::min(stretch.begin, begin), std::max(stretch.end, end)};
      near = stretches_.erase(near);
    }
    stretches_[stretch.begin] = stretch.end;
    return stretch;
  }

  // By a quarter of the stretch, so that little is wasted on one who reads only a shard of each tensor.
  void fetch_after(Extent stretch, Extent tensor) {
    const bool spans_tensors = stretch.begin < tensor.begin;
    const std::uint64_t ahead = std::clamp((stretch.end - stretch.begin) / 4, kLeastRangeBytes, kMostAheadBytes);
    if (!spans_tensors && ahead < kRangeBytes / 2) return;
    std::uint64_t limit = spans_tensors ? file_bytes_ : tensor.end;
    if (const auto next = stretches_.upper_bound(stretch.begin); next != stretches_.end()) {
      limit = std::min(limit, next->first);
    }
    for (std::uint64_t begin = stretch.end; begin < std::min(limit, stretch.end + ahead);) {
      const auto next = ranges_.upper_bound(begin);
      if (next != ranges_.begin() && std::prev(next)->second->end > begin) {
        begin = std::prev(next)->second->end;
        continue;
      }
      const std::uint64_t end =
          std::min({begin + std::min(ahead, kRangeBytes), limit, next != ranges_.end() ? next->first : limit});
      ranges_.emplace(begin, std::make_shared<FetchedRange>(Extent{begin, end}, made_++, pool_, fetch_));
    }
  }

  std::uint64_t file_bytes_;
  Fetch fetch_;
  BufferPool pool_;
  std::mutex mutex_;
  std::map<std::uint64_t, std::uint64_t> stretches_;  // their ends by their starts
  std::uint64_t made_ = 0;
  std::map<std::uint64_t, std::shared_ptr<FetchedRange>> ranges_;
};

class Download final : public ReadOnlyFile {
 public:
  Download(std::shared_ptr<ObjectStore> store, Path path, const StoreReply& first, std::string start)
      : store_(std::move(store)),
        path_(std::move(path)),
        etag_(first.etag),
        bytes_(first.object_bytes),
        start_(std::move(start)),
        ahead_(std::make_unique<ReadAhead>(bytes_, [this](auto offset, auto out) { return fetch(offset, out); })) {}

  // A forked child, such as a loader's worker, has none of the threads.
  ~Download() override {
    if (getpid() != process_) std::ignore = ahead_.release();
  }

  [[nodiscard]] const Path& path() const override { return path_; }
  Result<std::uint64_t> size() override { return bytes_; }

  Result<std::size_t> read_some(std::uint64_t offset, std::span<std::byte> out) override {
    out = out.first(std::min<std::uint64_t>(out.size(), bytes_ - std::min(offset, bytes_)));
    return fetch(offset, out).map([&] { return out.size(); });
  }

  Status read_part(Extent whole, std::uint64_t offset, std::span<std::byte> out) override {
    if (out.empty() || offset > bytes_ || out.size() > bytes_ - offset || getpid() != process_) {
      return read_exact(*this, offset, out);
    }
    return ahead_->read({whole.begin, std::min(whole.end, bytes_)}, offset, out);
  }

 private:
  using Clock = std::chrono::steady_clock;

  Status fetch(std::uint64_t offset, std::span<std::byte> out) {
    if (out.empty()) return {};
    if (offset + out.size() <= start_.size()) {
      std::ranges::copy(bytes_of(start_).subspan(offset, out.size()), out.begin());
      return {};
    }
    const bool is_parent = getpid() == process_;
    if (is_parent) CKPT_TRY(recent_failure());
    Result<StoreReply> reply = store_->send({StoreRequest::Kind::get, path_, offset, out, {}, etag_});
    if (reply ? reply->count != out.size() || reply->etag != etag_ : reply.error().code == Code::AlreadyExists) {
      reply =
          at(path_.native(), fail(Code::IoError, "the object was replaced while it was being read. Read it again."));
    }
    if (reply && is_parent) progress_.add(path_, out.size(), bytes_);
    if (reply) return {};
    if (is_parent && reply.error().code != Code::Cancelled) {
      const std::lock_guard lock(mutex_);
      failure_ = {reply.error(), Clock::now()};
    }
    return Failure(reply.error());
  }

  // A pass over all pieces goes on after a failure, and must not wait out the retries for each.
  Status recent_failure() {
    const std::lock_guard lock(mutex_);
    if (failure_ && Clock::now() - failure_->second < 10 * store_->settings.first_pause)
      return Failure(failure_->first);
    return {};
  }

  std::shared_ptr<ObjectStore> store_;
  Path path_;
  std::string etag_;
  std::uint64_t bytes_;
  std::string start_;
  int process_ = getpid();
  TransferProgress progress_{"downloaded"};
  std::mutex mutex_;
  std::optional<std::pair<Error, Clock::time_point>> failure_;
  std::unique_ptr<ReadAhead> ahead_;  // last, since its threads use the rest
};

}  // namespace

Result<std::unique_ptr<File>> open_download(std::shared_ptr<ObjectStore> store, const Path& path) {
  std::string start(kStartBytes, '\0');
  const StoreReply first = CKPT_TRY(store->send({StoreRequest::Kind::get, path, 0, writable_bytes_of(start)}));
  return std::make_unique<Download>(std::move(store), path, first, start.substr(0, first.count));
}

}  // namespace ckpt
