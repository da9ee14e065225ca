// When the loop's steps are saved, which is in the background.
#pragma once

#include <optional>

#include "trainer/train/loop.h"

namespace ckpt {

// All calls are collective.
class Saves {
 public:
  Saves(Training& training, Observer& observer);

  // After each whole step but the last: saves it if it is due.
  [[nodiscard]] Status consider(bool validated);
  // On return the present step is committed.
  [[nodiscard]] Status finish();

 private:
  [[nodiscard]] std::uint64_t step() const { return t_.progress.step; }
  Status save_now();
  Status collect();
  Status accept(const Saved& saved);

  Training& t_;
  Observer& observer_;
  std::optional<std::uint64_t> committed_;
};

}  // namespace ckpt
