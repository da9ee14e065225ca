#pragma once

#include <condition_variable>
#include <mutex>
#include <vector>

#include "format/file/source.h"

namespace ckpt {

// A Source as it is now, for a writer on another thread, although its owner will want to change it.
//
// The writer takes pieces from the front, out of the live source. When the owner calls release(), the pieces at the
// back are copied for as long as the spare memory lasts, and the owner waits for the writer to take those in between.
// The live source is never read after release() has returned.
class Snapshot final : public Source {
 public:
  Snapshot(const Source& live, std::span<std::byte> spare);

  [[nodiscard]] std::string_view format() const override { return live_.format(); }

  // Fails with IoError for a piece that is read again after it was taken and released.
  [[nodiscard]] Status read(const Piece& piece, std::span<std::byte> out) const override;

  // For the owner: returns once the live source may change.
  void release(unsigned threads);

  // For the writer: it will read no more, whether it succeeded or not.
  void abandon();

 private:
  enum class Place : std::uint8_t { live, taken, copying, copied };

  void copy(std::uint64_t index);

  const Source& live_;
  std::span<std::byte> spare_;
  std::vector<std::uint64_t> slots_;  // where pieces go in spare_, from the last one backwards, while they fit

  mutable std::mutex mutex_;
  mutable std::condition_variable changed_;
  mutable std::vector<Place> places_;
  mutable std::uint64_t live_pieces_;
  mutable std::uint64_t live_readers_ = 0;
  bool released_ = false;
  bool abandoned_ = false;
};

}  // namespace ckpt
