#include "format/base/parallel.h"

#include <sched.h>

#include <algorithm>
#include <atomic>
#include <exception>
#include <future>
#include <mutex>
#include <system_error>
#include <thread>
#include <utility>
#include <vector>

namespace ckpt {
namespace {

thread_local const std::function<Status()>* innermost_poll = nullptr;

}  // namespace

Interruptible::Interruptible(std::function<Status()> poll)
    : poll_(std::move(poll)), outer_(std::exchange(innermost_poll, &poll_)) {}

Interruptible::~Interruptible() { innermost_poll = outer_; }

Status Interruptible::poll() { return innermost_poll != nullptr && *innermost_poll ? (*innermost_poll)() : Status(); }

Status Interruptible::wait(const std::function<bool(std::chrono::milliseconds)>& done) {
  while (!done(std::chrono::milliseconds(50))) CKPT_TRY(poll());
  return {};
}

Status Interruptible::sleep(std::chrono::duration<double> time) {
  using Clock = std::chrono::steady_clock;
  return wait([end = Clock::now() + std::chrono::ceil<Clock::duration>(time)](std::chrono::milliseconds patience) {
    std::this_thread::sleep_until(std::min(end, Clock::now() + patience));
    return Clock::now() >= end;
  });
}

std::function<Status()> until_set(const std::atomic<bool>& flag) {
  return [&flag] { return flag ? fail(Code::Cancelled, "stopped.") : Status(); };
}

unsigned available_threads() {
  cpu_set_t cpus;
  if (sched_getaffinity(0, sizeof cpus, &cpus) != 0) return std::max(1U, std::thread::hardware_concurrency());
  return CPU_COUNT(&cpus);
}

Status parallel_for(std::uint64_t count, const Work& work,
                    const std::function<Status(std::uint64_t index, unsigned worker)>& task) {
  std::atomic<std::uint64_t> next = 0;
  std::mutex mutex;
  std::atomic<std::uint64_t> end = count;  // or the lowest index that has failed
  Status outcome;
  std::exception_ptr thrown;

  const auto perform = [&](std::uint64_t index, unsigned worker) {
    Status status = task(index, worker);
    const bool polls = status && worker == 0 && work.poll;
    if (polls) status = work.poll();
    if (status) return;
    const std::lock_guard lock(mutex);
    if (index < end) {
      end = polls ? 0 : index;  // no other thread need finish its run to be stopped
      outcome = std::move(status);
    }
  };
  const auto drain = [&](unsigned worker) {
    try {
      for (std::uint64_t seen = next; seen < end; seen = next) {
        // The runs grow shorter towards the end, so that the threads finish together.
        const std::uint64_t share = (count - seen) / 2 / std::max(work.threads, 1U);
        const std::uint64_t run = std::max<std::uint64_t>(std::min<std::uint64_t>(share, work.run), 1);
        const std::uint64_t first = next.fetch_add(run);
        for (std::uint64_t index = first; index < first + run && index < end; ++index) perform(index, worker);
      }
    } catch (...) {
      const std::lock_guard lock(mutex);
      end = 0;
      thrown = std::current_exception();
    }
  };

  std::atomic<bool> interrupted = false;
  std::vector<std::future<void>> others;
  try {
    for (unsigned worker = 1; worker < std::min<std::uint64_t>(work.threads, count); ++worker) {
      others.push_back(std::async(std::launch::async, [&, worker] {
        const Interruptible scope(until_set(interrupted));
        drain(worker);
      }));
    }
  } catch (const std::system_error&) {
    // The process may have no more threads: those that started do all the work.
  }
  drain(0);
  const Status waited = Interruptible::wait([&](std::chrono::milliseconds patience) {
    while (!others.empty() && others.back().wait_for(patience) == std::future_status::ready) others.pop_back();
    return others.empty();
  });
  interrupted = true;
  others.clear();
  if (thrown) std::rethrow_exception(thrown);
  return waited ? outcome : waited;
}

}  // namespace ckpt
