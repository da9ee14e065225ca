#include "format/run/snapshot.h"

#include <algorithm>

namespace ckpt {

Snapshot::Snapshot(const Shard& live, std::span<std::byte> spare)
    : live_(live), spare_(spare), places_(live.parts(), Place::live), live_parts_(live.parts()) {
  for (std::uint64_t used = 0; slots_.size() < places_.size();) {
    const std::size_t bytes = live.bytes_of_part(places_.size() - 1 - slots_.size());
    if (bytes > spare_.size() - used) break;
    slots_.push_back(used);
    used += bytes;
  }
}

std::span<std::byte> Snapshot::slot_of(std::size_t part) const {
  return spare_.subspan(slots_[places_.size() - 1 - part], live_.bytes_of_part(part));
}

Status Snapshot::read(std::size_t part, std::span<std::byte> out) {
  if (live_.schedule() != nullptr && places_.size() - part <= slots_.size()) copy(part);
  std::unique_lock lock(mutex_);
  Place& place = places_[part];
  changed_.wait(lock, [&] { return place != Place::copying; });
  if (place == Place::copied) {
    lock.unlock();
    std::ranges::copy(slot_of(part), out.begin());
    return {};
  }
  if (released_) return fail(Code::IoError, "the disk lost part of the save, and the state has changed since.");
  if (place == Place::live) --live_parts_;
  place = Place::taken;
  ++live_readers_;
  lock.unlock();
  Status status = live_.read(part, out);
  lock.lock();
  if (--live_readers_ == 0 && live_parts_ == 0) changed_.notify_all();
  return status;
}

// A part that cannot be copied stays live, and the writer meets the same failure.
void Snapshot::copy(std::size_t part) {
  std::unique_lock lock(mutex_);
  if (abandoned_ || places_[part] != Place::live) return;
  places_[part] = Place::copying;
  lock.unlock();
  const bool copied = live_.read(part, slot_of(part)).has_value();
  lock.lock();
  places_[part] = copied ? Place::copied : Place::live;
  if (copied) --live_parts_;
  changed_.notify_all();
}

void Snapshot::release(unsigned threads) {
  std::unique_lock lock(mutex_);
  if (released_) return;
  if (live_parts_ > 0 && !abandoned_) {
    lock.unlock();
    std::ignore = parallel_for(slots_.size(), {.threads = threads}, [this](std::uint64_t from_back, unsigned) {
      copy(places_.size() - 1 - from_back);
      return Status();
    });
    lock.lock();
  }
  changed_.wait(lock, [this] { return abandoned_ || (live_parts_ == 0 && live_readers_ == 0); });
  released_ = true;
}

void Snapshot::abandon() {
  const std::lock_guard lock(mutex_);
  abandoned_ = true;
  changed_.notify_all();
}

}  // namespace ckpt
