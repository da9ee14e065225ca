#include <algorithm>
#include <cmath>
#include <fstream>
#include <functional>
#include <numeric>
#include <random>

#include "format/file/arena.h"
#include "format/layout/floats.h"
#include "tools/bench/bench.h"
#include "trainer/kernels/isa.h"
#include "trainer/kernels/kernel_set.h"
#include "trainer/kernels/linear.h"

namespace ckpt {
namespace {

// One of the three products, and the same in the form that the reference reads.
struct Form {
  std::string name;
  std::function<void()> run;
  kernels::Product product;
};

// Linux has no name for an Arm processor, only the number of its part.
std::string cpu_name() {
  std::ifstream facts("/proc/cpuinfo");
  for (std::string line; std::getline(facts, line);) {
    std::string value = line.substr(std::min(line.size(), line.find(':') + 2));
    if (line.starts_with("model name")) return value;
    if (line.starts_with("CPU part")) return "Arm part " + value;
  }
  return "This processor";
}

Result<Arena> random_matrix(std::uint64_t rows, std::uint64_t cols, std::mt19937& generator) {
  Arena matrix = CKPT_TRY(Arena::allocate(rows * cols * sizeof(float)));
  std::uniform_real_distribution<float> uniform(-1, 1);
  for (float& value : matrix.as<float>()) value = uniform(generator);
  return matrix;
}

// The best of many short bursts, since other work on the machine can only lower it.
double peak_gflops(Precision precision) {
  constexpr std::size_t kRounds = 1'000'000;
  std::vector<double> operations(thread_count());
  double best = 0;
  kernels::with_team([&] {
    for (int burst = 0; burst < 50; ++burst) {
      const double seconds = seconds_of([&] {
        kernels::parallel_tasks(operations.size(), 1, [&](std::size_t task, float* sink) {
          *sink = 0.5F;
          operations[task] = kernels::active_kernels().in(precision).multiply_add_burst(kRounds, sink);
        });
      });
      best = std::max(best, std::accumulate(operations.begin(), operations.end(), 0.0) / seconds / 1e9);
    }
  });
  return best;
}

// Samples the last output, which lies in a ragged tile if any does, and then random ones.
double sampled_error(const kernels::Product& p, Precision precision, std::mt19937& generator) {
  const auto factor = [=](float value) -> double {
    if (precision == Precision::f32) return value;
    std::array<std::byte, 2> narrow{};
    from_f32(DType::bf16, {&value, 1}, narrow);
    to_f32(DType::bf16, narrow, {&value, 1});
    return value;
  };
  double worst = 0;
  double largest = 0;
  for (int sample = 0; sample < 1000; ++sample) {
    const std::size_t i = sample == 0 ? p.rows - 1 : generator() % p.rows;
    const std::size_t j = sample == 0 ? p.cols - 1 : generator() % p.cols;
    double sum = p.bias != nullptr ? p.bias[j] : 0;
    for (std::size_t k = 0; k < p.depth; ++k) {
      const double a = factor(p.a.data[i * p.a.outer_stride + k * p.a.depth_stride]);
      sum += a * factor(static_cast<const float*>(p.b.values.data)[j * p.b.outer_stride + k * p.b.depth_stride]);
    }
    const double difference = std::abs(sum - p.out[i * p.out_stride + j]);
    if (std::isnan(difference)) return difference;
    worst = std::max(worst, difference);
    largest = std::max(largest, std::abs(sum));
  }
  return worst / largest;
}

Result<MatmulReport::Product> measure(const Form& form, Precision precision, unsigned repeats,
                                      std::mt19937& generator) {
  const kernels::Product& p = form.product;
  form.run();
  // Rounding errors add up like a random walk. One missing term would be about 1 / sqrt(depth) of an output.
  const double tolerance = 5e-7 * std::sqrt(static_cast<double>(p.depth));
  const double error = sampled_error(p, precision, generator);
  if (!(error <= tolerance)) {
    return fail(Code::Diverged, "the {} product is off by {:.1e}, where rounding explains {:.1e}. Please report it.",
                form.name, error, tolerance);
  }
  std::vector<double> seconds;
  // A small product is timed as a step runs it: many in a row, on threads that stay ready.
  const std::size_t operations = 2 * p.rows * p.cols * p.depth;
  const std::size_t series = kernels::divide_up(4'000'000'000, operations);
  const auto run_series = [&] {
    for (std::size_t done = 0; done < series; ++done) form.run();
  };
  while (seconds.size() < repeats) seconds.push_back(seconds_of([&] { kernels::with_team(run_series); }));
  return MatmulReport::Product{form.name, error, 1e-9 * static_cast<double>(series * operations) / median(seconds)};
}

Status measure_layer(MatmulReport::Layer& layer, Precision precision, unsigned repeats) {
  const std::size_t rows = layer.rows, inputs = layer.inputs, outputs = layer.outputs;
  std::mt19937 generator;
  const Arena in_memory = CKPT_TRY(random_matrix(rows, inputs, generator));
  const Arena weight_memory = CKPT_TRY(random_matrix(outputs, inputs, generator));
  const Arena bias_memory = CKPT_TRY(random_matrix(outputs, 1, generator));
  const Arena out_memory = CKPT_TRY(random_matrix(rows, outputs, generator));
  float* const in = in_memory.as<float>().data();
  float* const weight = weight_memory.as<float>().data();
  float* const bias = bias_memory.as<float>().data();
  float* const out = out_memory.as<float>().data();

  // Each product overwrites the one matrix that it does not read.
  const LinearShape shape{rows, inputs, outputs, outputs, precision};
  const Form forms[] = {
      {"forward",
       [&] { linear_forward(shape, in, weight, out, {.bias = bias}); },
       {rows, outputs, inputs, {in, inputs, 1}, {weight, inputs, 1}, out, outputs, bias}},
      {"backward_input",
       [&] { linear_backward_input(shape, out, weight, in); },
       {rows, inputs, outputs, {out, outputs, 1}, {weight, 1, inputs}, in, inputs}},
      {"backward_weight",
       [&] { linear_backward_weight(shape, out, in, weight); },
       {outputs, inputs, rows, {out, 1, outputs}, {in, 1, inputs}, weight, inputs}},
  };
  for (const Form& form : forms) layer.products.push_back(CKPT_TRY(measure(form, precision, repeats, generator)));
  return {};
}

}  // namespace

Result<MatmulReport> bench_matmul(Precision precision, unsigned repeats) {
  MatmulReport report{cpu_name(), peak_gflops(precision)};
  for (MatmulReport::Layer* const layer : {&report.large, &report.small}) {
    CKPT_TRY(measure_layer(*layer, precision, repeats));
    report.peak_gflops = std::max(report.peak_gflops, peak_gflops(precision));
  }
  return report;
}

}  // namespace ckpt
