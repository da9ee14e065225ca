#include "trainer/kernels/parallel.h"

#include <omp.h>
#include <sys/mman.h>

#include <atomic>
#include <chrono>
#include <memory>
#include <new>
#include <span>
#include <thread>
#include <vector>

#include "trainer/kernels/isa.h"
#include "trainer/kernels/processor.h"

namespace ckpt {
namespace {

std::atomic<int> chosen_threads{0};

// Denormals cost a hundred cycles each on many CPUs, and the moments of a rarely used weight decay into them. The whole
// control word is set, so that no rounding mode of the host program reaches a result either.
class FlushDenormals {
 public:
  FlushDenormals() : saved_(kernels::float_mode()) { kernels::set_float_mode(kernels::kFlushingMode); }
  ~FlushDenormals() { kernels::set_float_mode(saved_); }
  FlushDenormals(const FlushDenormals&) = delete;
  FlushDenormals& operator=(const FlushDenormals&) = delete;

 private:
  std::uint64_t saved_;
};

// In huge pages where the system has them: a packed block then needs one TLB entry, and spreads evenly over the cache.
float* thread_scratch(std::size_t floats) {
  constexpr std::size_t kHugePage = std::size_t{2} << 20;
  struct Release {
    void operator()(void* memory) const { operator delete(memory, std::align_val_t(kHugePage)); }
  };
  thread_local std::unique_ptr<void, Release> memory;
  thread_local std::size_t bytes = 0;
  if (const std::size_t needed = kernels::round_up(floats * sizeof(float), kHugePage); needed > bytes) {
    memory.reset(operator new(needed, std::align_val_t(kHugePage)));
    bytes = needed;
    madvise(memory.get(), bytes, MADV_HUGEPAGE);
  }
  return static_cast<float*>(memory.get());
}

struct Job {
  std::size_t tasks, scratch_floats;
  kernels::TaskFunction function;
  const void* context;

  void run(std::size_t task) const {
    const FlushDenormals flush;
    function(context, task, thread_scratch(scratch_floats));
  }
};

// Spins for about as long as a small kernel takes, then lets others have the core: the awaited thread may need it.
template <class Condition>
void wait_until(const Condition& condition) {
  constexpr int kSpins = 2000;
  constexpr int kSpinsAndYields = 3000;
  for (int tries = 0; !condition(); tries = std::min(tries + 1, kSpinsAndYields)) {
    if (tries < kSpins) {
      kernels::pause_briefly();
    } else if (tries < kSpinsAndYields) {
      std::this_thread::yield();
    } else {
      std::this_thread::sleep_for(std::chrono::microseconds(50));
    }
  }
}

// The threads of one OpenMP region. A job waits for its tasks and never for a thread, so one that has lost its core to
// a background save holds nobody up, as it would at a barrier. A thread reads the job only while it holds a task of it.
class Team {
 public:
  // Task i is first offered to seat i, whose cache holds its share of the last kernel's output.
  struct alignas(64) Seat {
    std::atomic<bool> offered{false};
  };

  explicit Team(std::span<Seat> seats) : seats_(seats) {}

  void lead(const Job& job) {
    const std::size_t seated = std::min(job.tasks, seats_.size());
    job_ = job;
    unfinished_ = job.tasks;
    unseated_ = job.tasks - seated;
    for (std::size_t seat = 1; seat < seated; ++seat) seats_[seat].offered.store(true, std::memory_order_release);
    run(0);
    run_unseated();
    for (std::size_t seat = 1; seat < seated; ++seat) run_offered(seat);
    wait_until([&] { return unfinished_ == 0; });
  }

  void follow(std::size_t seat) {
    thread_scratch(1);
    while (!dismissed_) {
      wait_until([&] { return seats_[seat].offered || dismissed_; });
      run_offered(seat);
      run_unseated();
    }
  }

  void dismiss() { dismissed_ = true; }

 private:
  void run(std::size_t task) {
    job_.run(task);
    --unfinished_;
  }
  void run_offered(std::size_t seat) {
    if (seats_[seat].offered && seats_[seat].offered.exchange(false)) run(seat);
  }
  void run_unseated() {
    for (std::size_t left = unseated_; left != 0; left = unseated_) {
      if (unseated_.compare_exchange_weak(left, left - 1)) run(job_.tasks - left);
    }
  }

  std::span<Seat> seats_;
  std::atomic<bool> dismissed_{false};
  alignas(64) Job job_{};
  std::atomic<std::size_t> unseated_{0}, unfinished_{0};
};

thread_local Team* current_team = nullptr;

}  // namespace

void set_threads(int threads) { chosen_threads = std::max(threads, 0); }

int thread_count() {
  const int chosen = chosen_threads;
  return chosen > 0 ? chosen : omp_get_max_threads();
}

namespace kernels {

std::size_t parts_worth(std::size_t floats) {
  constexpr std::size_t kFloatsWorthAThread = 8192;
  return std::clamp<std::size_t>(floats / kFloatsWorthAThread, 1, thread_count());
}

void run_team(void (*function)(const void*), const void* context) {
  const int threads = thread_count();
  if (current_team != nullptr || threads == 1) return function(context);
  thread_local std::vector<Team::Seat> seats;
  if (seats.size() < static_cast<std::size_t>(threads)) seats = std::vector<Team::Seat>(threads);
  // Should OpenMP start fewer threads, the leader does the tasks of the empty seats.
  Team team({seats.data(), static_cast<std::size_t>(threads)});
#pragma omp parallel num_threads(threads)
  {
    if (const int seat = omp_get_thread_num(); seat != 0) {
      team.follow(seat);
    } else {
      current_team = &team;
      function(context);
      current_team = nullptr;
      team.dismiss();
    }
  }
}

void run_tasks(std::size_t tasks, std::size_t scratch_floats, TaskFunction function, const void* context) {
  const Job job{tasks, scratch_floats, function, context};
  if (tasks > 1 && thread_count() > 1) return with_team([&] { current_team->lead(job); });
  for (std::size_t task = 0; task < tasks; ++task) job.run(task);
}

}  // namespace kernels
}  // namespace ckpt
