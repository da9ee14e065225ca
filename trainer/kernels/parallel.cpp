#include "trainer/kernels/parallel.h"

#include <omp.h>
#include <sys/mman.h>
#include <xmmintrin.h>

#include <atomic>
#include <memory>
#include <new>

#include "trainer/kernels/isa.h"

namespace ckpt {
namespace {

std::atomic<int> chosen_threads{0};

// Denormals cost a hundred cycles each on many CPUs, and the moments of a rarely used weight decay into them. The whole
// control word is set, so that no rounding mode of the host program reaches a result either.
class FlushDenormals {
 public:
  FlushDenormals() : saved_(_mm_getcsr()) { _mm_setcsr(_MM_MASK_MASK | _MM_FLUSH_ZERO_ON | kDenormalsAreZero); }
  ~FlushDenormals() { _mm_setcsr(saved_); }
  FlushDenormals(const FlushDenormals&) = delete;
  FlushDenormals& operator=(const FlushDenormals&) = delete;

 private:
  static constexpr unsigned kDenormalsAreZero = 0x40;
  unsigned saved_;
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

void run_tasks(std::size_t tasks, std::size_t scratch_floats, TaskFunction function, const void* context) {
  const int threads = thread_count();
  if (tasks <= 1 || threads == 1) {
    const FlushDenormals flush;
    float* scratch = thread_scratch(scratch_floats);
    for (std::size_t task = 0; task < tasks; ++task) function(context, task, scratch);
    return;
  }
  // A thread's first task is fixed, so that it finds its share of the last kernel's output in its own cache. The rest
  // go to whoever is free, since a background save takes time from some cores and not from others.
  std::atomic<std::size_t> taken{0};
#pragma omp parallel num_threads(threads)
  {
    const FlushDenormals flush;
    float* scratch = thread_scratch(scratch_floats);
    const std::size_t team = omp_get_num_threads();
    for (std::size_t task = omp_get_thread_num(); task < tasks; task = team + taken++) {
      function(context, task, scratch);
    }
  }
}

}  // namespace kernels
}  // namespace ckpt
