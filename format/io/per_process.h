#pragma once

#include <unistd.h>

#include <atomic>

namespace ckpt {

// The one T of this process. A forked child makes its own, since its parent's may be locked or hold the parent's
// connections. None is destroyed, so a thread may outlast main().
template <class T>
T& per_process() {
  struct Owned {
    int process = getpid();
    T value;
  };
  static std::atomic<Owned*> current = nullptr;
  Owned* found = current;
  if (found != nullptr && found->process == getpid()) return found->value;
  auto* made = new Owned;
  if (current.compare_exchange_strong(found, made)) return made->value;
  delete made;
  return found->value;
}

}  // namespace ckpt
