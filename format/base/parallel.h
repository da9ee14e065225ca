// Work shared among plain threads. They start and end with each job, so a process may fork between jobs, and they
// leave the OpenMP runtime of the host program alone.
#pragma once

#include <atomic>
#include <chrono>
#include <cstdint>
#include <functional>

#include "format/base/result.h"

namespace ckpt {

inline constexpr unsigned kMaxThreads = 1024;  // the most that a user may ask for

// The CPUs that this process may run on.
[[nodiscard]] unsigned available_threads();

// How a long job is run.
struct Work {
  unsigned threads = available_threads();
  // Called often, on the calling thread alone. A failure ends the job with that error.
  std::function<Status()> poll;
  // The most consecutive tasks that a thread takes at once.
  unsigned run = 1;
};

// A wait for another machine lies below every Work. While this lives, such waits of this thread, and of the workers
// that it starts, end once `poll` fails. With an empty function nothing ends them.
class Interruptible {
 public:
  explicit Interruptible(std::function<Status()> poll);
  Interruptible(const Interruptible&) = delete;
  ~Interruptible();

  // Asks this thread's innermost.
  [[nodiscard]] static Status poll();
  // Calls done(patience), which may wait that long, until it is true.
  [[nodiscard]] static Status wait(const std::function<bool(std::chrono::milliseconds)>& done);
  [[nodiscard]] static Status sleep(std::chrono::duration<double> time);

 private:
  std::function<Status()> poll_;
  const std::function<Status()>* outer_;
};

// A poll that fails with Cancelled once the flag is set.
[[nodiscard]] std::function<Status()> until_set(const std::atomic<bool>& flag);

// Calls task(index, worker) for each index below `count`, handing them out in order. `worker` is below work.threads
// and no two running tasks share it. After a failure no later task starts, and the one of the lowest index is returned.
[[nodiscard]] Status parallel_for(std::uint64_t count, const Work& work,
                                  const std::function<Status(std::uint64_t index, unsigned worker)>& task);

}  // namespace ckpt
