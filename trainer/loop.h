// The training loop. A step is its update, then its validation and its sample; only whole steps are saved.
#pragma once

#include <functional>
#include <string>

#include "trainer/training.h"

namespace ckpt {

struct Update {
  std::uint64_t step;
  float loss;
  float gradient_norm;
  double milliseconds;  // since the update before, waiting included
};

// All calls come from the loop's thread.
class Observer {
 public:
  virtual ~Observer() = default;
  virtual void updated(const Update& update) = 0;
  virtual void validated(std::uint64_t step, float loss) = 0;
  virtual void sampled(std::uint64_t step, const std::string& text) = 0;
  virtual void committed(std::uint64_t step) = 0;
};

// Trains until flags.steps, or until `should_stop` says so, and commits the step that it has reached. It commits that
// step also before it fails with Diverged or on unreadable data.
[[nodiscard]] Status train(Training& training, Observer& observer, const std::function<bool()>& should_stop);

}  // namespace ckpt
