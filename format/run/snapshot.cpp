#include "format/run/snapshot.h"

#include <algorithm>

namespace ckpt {

Snapshot::Snapshot(const Source& live, std::span<std::byte> spare)
    : Source(live.shared_catalog(), live.path()),
      live_(live),
      spare_(spare),
      places_(catalog().piece_count(), Place::live),
      live_pieces_(catalog().piece_count()) {
  for (std::uint64_t used = 0; slots_.size() < places_.size();) {
    const std::size_t bytes = catalog().piece(places_.size() - 1 - slots_.size()).bytes;
    if (bytes > spare_.size() - used) break;
    slots_.push_back(used);
    used += bytes;
  }
}

Status Snapshot::read(const Piece& piece, std::span<std::byte> out) const {
  std::unique_lock lock(mutex_);
  Place& place = places_[piece.index];
  changed_.wait(lock, [&] { return place != Place::copying; });
  if (place == Place::copied) {
    lock.unlock();
    std::ranges::copy(spare_.subspan(slots_[places_.size() - 1 - piece.index], piece.bytes), out.begin());
    return {};
  }
  if (released_) return fail(Code::IoError, "the disk lost part of the save, and the state has changed since.");
  if (place == Place::live) --live_pieces_;
  place = Place::taken;
  ++live_readers_;
  lock.unlock();
  Status status = live_.read(piece, out);
  lock.lock();
  if (--live_readers_ == 0 && live_pieces_ == 0) changed_.notify_all();
  return status;
}

// A piece that cannot be copied stays live, and the writer meets the same failure.
void Snapshot::copy(std::uint64_t index) {
  std::unique_lock lock(mutex_);
  if (abandoned_ || places_[index] != Place::live) return;
  places_[index] = Place::copying;
  lock.unlock();
  const Piece piece = catalog().piece(index);
  const bool copied = live_.read(piece, spare_.subspan(slots_[places_.size() - 1 - index], piece.bytes)).has_value();
  lock.lock();
  places_[index] = copied ? Place::copied : Place::live;
  if (copied) --live_pieces_;
  changed_.notify_all();
}

void Snapshot::release(unsigned threads) {
  std::unique_lock lock(mutex_);
  if (released_) return;
  if (live_pieces_ > 0 && !abandoned_) {
    lock.unlock();
    std::ignore = parallel_for(slots_.size(), {.threads = threads}, [this](std::uint64_t from_back, unsigned) {
      copy(places_.size() - 1 - from_back);
      return Status();
    });
    lock.lock();
  }
  changed_.wait(lock, [this] { return abandoned_ || (live_pieces_ == 0 && live_readers_ == 0); });
  released_ = true;
}

void Snapshot::abandon() {
  const std::lock_guard lock(mutex_);
  abandoned_ = true;
  changed_.notify_all();
}

}  // namespace ckpt
