#pragma once

#include <chrono>
#include <future>
#include <memory>
#include <mutex>
#include <optional>

#include "format/run/run_folder.h"
#include "format/run/snapshot.h"

namespace ckpt {

// Commits steps on another thread, one at a time, and writes the file that a blocking commit would.
//
//   start(shard);  ... only read the state ...  release();  ... change it ...  collect(kForever);
//
// One call at a time. Destroying the saver waits for its save, but only collect() tells the outcome.
class BackgroundSaver {
 public:
  struct Outcome {
    std::uint64_t step;
    Result<Written> written;
  };
  static constexpr std::chrono::milliseconds kForever = std::chrono::hours(24 * 365);

  // `spare_bytes` bounds the memory for copies. By default it is two thirds of the state, of which only as much becomes
  // resident as a slow disk makes necessary, or all that goes to a bucket, or that one of several ranks writes or
  // sends. It is never more by default than half of the free memory, for all the `neighbours` on this machine together.
  // Nothing else may use `ranks` during a save.
  BackgroundSaver(RunFolder& run, std::optional<std::uint64_t> spare_bytes, unsigned threads,
                  Ranks& ranks = Ranks::alone(), unsigned neighbours = 1)
      : run_(run), spare_bytes_(spare_bytes), threads_(threads), ranks_(ranks), neighbours_(neighbours) {}

  [[nodiscard]] bool busy() const { return pending_.valid(); }

  // Whether collect() would return at once.
  [[nodiscard]] bool ended() const {
    return !busy() || pending_.wait_for(std::chrono::seconds(0)) == std::future_status::ready;
  }

  // Collective. The saver must not be busy. The shard lives until its outcome is collected.
  // `on_commit` is called on the other thread once the step is durable, with how long a release has taken by then.
  using OnCommit = std::function<void(const Written&, std::chrono::duration<double> released_in)>;
  void start(Shard shard, OnCommit on_commit = {});

  // Returns once the shard's memory may change.
  void release();
  // The same on another thread, for a caller that has more to do than wait: whether it is done within `patience`.
  [[nodiscard]] bool release_within(std::chrono::milliseconds patience);

  // The outcome of the save, if there is one and it ends within `patience`.
  [[nodiscard]] std::optional<Outcome> collect(std::chrono::milliseconds patience);

 private:
  using Clock = std::chrono::steady_clock;

  void reserve(const Shard& shard);
  void release_snapshot();

  RunFolder& run_;
  std::optional<std::uint64_t> spare_bytes_;
  unsigned threads_;
  Ranks& ranks_;
  unsigned neighbours_;
  Arena spare_;  // kept between saves: fresh pages cost as much as the copy
  std::unique_ptr<Shard> shard_;
  std::unique_ptr<Snapshot> snapshot_;
  std::mutex mutex_;  // for these two
  std::optional<Clock::time_point> release_began_, release_ended_;
  std::future<void> releasing_;  // these two come last, so that they are waited for first
  std::future<Result<Written>> pending_;
};

}  // namespace ckpt
