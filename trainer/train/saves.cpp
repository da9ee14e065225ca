#include "trainer/train/saves.h"

namespace ckpt {

Saves::Saves(Training& training, Observer& observer) : t_(training), observer_(observer) {
  if (t_.resumed) committed_ = step();
}

// A step is ranked only once the save before it has ended, so what is saved does not depend on the disk's speed.
Status Saves::consider(bool validated) {
  const bool competes = validated && t_.flags.keep_best != 0;
  if (t_.run->busy() && (competes || CKPT_TRY(t_.run->has_ended()))) CKPT_TRY(collect());
  if (!CKPT_TRY(t_.run->due(step(), competes && t_.folder().index().would_be_best(step())))) return {};
  const auto began = std::chrono::steady_clock::now();
  CKPT_TRY(collect());
  if (committed_ == step()) return {};
  const std::chrono::duration<double> waited = std::chrono::steady_clock::now() - began;
  return t_.run->start(CKPT_TRY(t_.shard()), waited.count()).map([](const auto&) {});
}

Status Saves::finish() {
  CKPT_TRY(collect());
  if (committed_ != step()) return save_now();
  return agree(t_.ranks(), t_.run->settle().map([](const auto&) {}));
}

Status Saves::save_now() {
  const Shard shard = CKPT_TRY(t_.shard());
  return accept(CKPT_TRY(t_.run->save(shard, t_.work)));
}

// The state of a background save that failed is gone, so the present one is saved in its place.
Status Saves::collect() {
  const Result<std::optional<Saved>> saved = t_.run->collect();
  if (saved) return *saved ? accept(**saved) : Status();
  return t_.ranks().background().connected() ? save_now() : Failure(saved.error());
}

// Training stops at an unhealthy step.
Status Saves::accept(const Saved& saved) {
  committed_ = saved.step;
  observer_.committed(saved.step);
  if (!saved.unhealthy) return {};
  Error error = *saved.unhealthy;
  error.message += " The step is marked unhealthy, and a resume passes over it.";
  return Failure(std::move(error));
}

}  // namespace ckpt
