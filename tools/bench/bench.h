// What `ckpt bench` measures. Each time is the median of `repeats`, which is at least 1.
#pragma once

#include <algorithm>
#include <chrono>
#include <filesystem>
#include <functional>
#include <vector>

#include "format/base/result.h"
#include "trainer/kernels/precision.h"

namespace ckpt {

// Saving and loading GPT-2 124M with both moments, 1.49 GB, through the installed library's functions.
struct IoReport {
  std::uint64_t file_bytes;
  double save_s;           // until the file and its name are durable
  double load_s;           // from a warm page cache into existing memory, verified as it lands
  double two_pass_load_s;  // the same after a pass that only verifies, so that a refusal changes nothing
};
// Works in a file of its own in `folder`, and removes it. Fails if what is loaded is not what was saved.
[[nodiscard]] Result<IoReport> bench_io(const std::filesystem::path& folder, unsigned repeats);

// A linear layer's three products, on the instruction set and the threads that the kernels are set to use.
struct MatmulReport {
  struct Product {
    std::string name;       // "forward" (with bias), "backward_input" or "backward_weight"
    double relative_error;  // the worst of sampled outputs against double precision, over the largest of them
    double gflops;
  };
  struct Layer {
    std::size_t rows, inputs, outputs;
    std::vector<Product> products;
  };
  std::string cpu;
  double peak_gflops;  // of multiply-adds that touch no memory, on all threads
  // The first layer of the MLP: of GPT-2 124M at 8 x 1024, and of the trainer's default model.
  Layer large{8192, 768, 3072}, small{1024, 128, 512};
};
// Fails, rather than time it, if a product is wrong.
[[nodiscard]] Result<MatmulReport> bench_matmul(Precision precision, unsigned repeats);

// Planning a sharded save on simulated ranks: 1,000 weights with both moments, 1 TB, each cut by rows among all ranks.
// Each figure is the largest of any rank.
struct PlanReport {
  static constexpr std::size_t kWeights = 1000, kRows = 10240, kColumns = 8192;
  std::uint64_t file_bytes;
  double cpu_s, again_cpu_s;                         // at the first save, and at one that keeps its plan
  std::uint64_t plan_messages, plan_bytes;           // sent and received at the first
  std::uint64_t rounds, save_messages, sent_bytes;   // of the save that is planned
  std::uint64_t written_bytes, least_written_bytes;  // the latter is the smallest
};
[[nodiscard]] Result<PlanReport> bench_plan(unsigned ranks);

[[nodiscard]] inline double seconds_of(const std::function<void()>& work) {
  const auto start = std::chrono::steady_clock::now();
  work();
  return std::chrono::duration<double>(std::chrono::steady_clock::now() - start).count();
}

[[nodiscard]] inline double median(std::vector<double> times) {
  std::ranges::sort(times);
  return (times[(times.size() - 1) / 2] + times[times.size() / 2]) / 2;
}

}  // namespace ckpt
