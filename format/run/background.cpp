#include "format/run/background.h"

#include <algorithm>
#include <stdexcept>

#include "format/io/memory.h"

namespace ckpt {

void BackgroundSaver::reserve(const Shard& shard) {
  std::uint64_t bytes = 0;
  for (std::size_t part = 0; part < shard.parts(); ++part) bytes += shard.bytes_of_part(part);
  const bool whole = shard.schedule() == nullptr;
  const std::uint64_t held = spare_.bytes().size();
  const std::uint64_t affordable = (available_memory() / neighbours_ + held) / 2;
  const std::uint64_t wanted = std::min(spare_bytes_ || !whole || is_url(run_.path()) ? bytes : bytes / 3 * 2,
                                        spare_bytes_.value_or(affordable));
  if (wanted <= held + (whole ? held / 8 : 0)) return;
  spare_ = Arena();
  // The state grows a little from save to save, and untouched pages cost nothing. Without any, release() waits longer.
  spare_ = Arena::allocate(whole ? wanted : std::min(wanted + wanted / 8, spare_bytes_.value_or(affordable)))
               .value_or(Arena());
}

void BackgroundSaver::start(Shard shard, OnCommit on_commit) {
  if (busy()) throw std::logic_error("the last background save was not collected");
  reserve(shard);
  shard_ = std::make_unique<Shard>(std::move(shard));
  snapshot_ = std::make_unique<Snapshot>(*shard_, spare_.bytes());
  release_began_ = release_ended_ = std::nullopt;
  pending_ = std::async(std::launch::async, [this, tell = std::move(on_commit)] {
    const std::unique_ptr<Snapshot, void (*)(Snapshot*)> finally(snapshot_.get(), [](Snapshot* s) { s->abandon(); });
    const Shard frozen = shard_->through([this](std::size_t part, auto out) { return snapshot_->read(part, out); });
    Result<Written> written = run_.commit(frozen, {.threads = threads_}, ranks_);
    if (!written || !tell) return written;
    std::unique_lock lock(mutex_);
    const Clock::time_point end = release_ended_.value_or(Clock::now());
    const Clock::duration released_in = end - release_began_.value_or(end);
    lock.unlock();
    tell(*written, released_in);
    return written;
  });
}

void BackgroundSaver::release_snapshot() {
  const auto note_first = [this](std::optional<Clock::time_point>& moment) {
    const std::lock_guard lock(mutex_);
    if (!moment) moment = Clock::now();
  };
  note_first(release_began_);
  snapshot_->release(threads_);
  note_first(release_ended_);
}

void BackgroundSaver::release() {
  if (busy()) release_snapshot();
}

bool BackgroundSaver::release_within(std::chrono::milliseconds patience) {
  if (!busy()) return true;
  if (!releasing_.valid())
    releasing_ = std::async(std::launch::async | std::launch::deferred, [this] { release_snapshot(); });
  if (releasing_.wait_for(patience) == std::future_status::timeout) return false;
  releasing_.wait();  // if the process could have no further thread, the work is done here
  return true;
}

std::optional<BackgroundSaver::Outcome> BackgroundSaver::collect(std::chrono::milliseconds patience) {
  if (!busy() || pending_.wait_for(patience) != std::future_status::ready) return std::nullopt;
  Outcome outcome{shard_->catalog().manifest().step.value_or(0), pending_.get()};
  releasing_ = {};
  snapshot_.reset();
  shard_.reset();
  return outcome;
}

}  // namespace ckpt
