#pragma once

#include <condition_variable>
#include <mutex>
#include <vector>

#include "format/run/shard.h"

namespace ckpt {

// A Shard as it is now, for a writer on another thread, although its owner will want to change it.
//
// The writer takes parts out of the live shard, mostly from the front. When the owner calls release(), the parts at the
// back are copied for as long as the spare memory lasts, and the owner waits for the writer to take the others.
// The live shard is never read after release() has returned.
//
// One process that tries a save again reads back what it had written. Several ranks cannot, so there the writer also
// copies the parts that it takes, if they have room.
class Snapshot {
 public:
  Snapshot(const Shard& live, std::span<std::byte> spare);

  // Fails with IoError for a part that is read again after it was taken and released.
  [[nodiscard]] Status read(std::size_t part, std::span<std::byte> out);

  // For the owner: returns once the live shard may change.
  void release(unsigned threads);

  // For the writer: it will read no more, whether it succeeded or not.
  void abandon();

 private:
  enum class Place : std::uint8_t { live, taken, copying, copied };

  void copy(std::size_t part);
  [[nodiscard]] std::span<std::byte> slot_of(std::size_t part) const;

  const Shard& live_;
  std::span<std::byte> spare_;
  std::vector<std::uint64_t> slots_;  // where parts go in spare_, from the last one backwards, while they fit

  std::mutex mutex_;
  std::condition_variable changed_;
  std::vector<Place> places_;
  std::uint64_t live_parts_;
  std::uint64_t live_readers_ = 0;
  bool released_ = false;
  bool abandoned_ = false;
};

}  // namespace ckpt
