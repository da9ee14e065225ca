// The choice of instruction set, the threads, the floating-point mode, and the scalar functions.
#include <doctest/doctest.h>

#include <cmath>
#include <thread>

#include "tests/trainer/kernels/support.h"
#include "trainer/kernels/adamw.h"
#include "trainer/kernels/isa.h"
#include "trainer/kernels/scalar_math.h"

namespace ckpt::testing {
namespace {

TEST_CASE("a cap lowers the instruction set, and an unknown one is refused") {
  const Machine restore(kernels::active_kernels(), 0);
  const std::string best(isa_name());
  REQUIRE(select_isa("avx512"));
  CHECK(isa_name() == (best == "avx512_bf16" ? "avx512" : best));
  REQUIRE(select_isa("avx2"));
  CHECK(isa_name() == (best.starts_with("avx512") ? "avx2" : best));
  REQUIRE(select_isa("baseline"));
  CHECK(isa_name() == "baseline");

  const Status refused = select_isa("avx");
  REQUIRE_FALSE(refused);
  CHECK(refused.error().code == Code::BadUsage);
  CHECK(refused.error().message.find("'avx'") != std::string::npos);
  CHECK(isa_name() == "baseline");

  REQUIRE(select_isa(""));
  CHECK(isa_name() == best);
}

TEST_CASE("a team runs every task of every job exactly once, and a job ends only after its tasks") {
  const Machine machine(kernels::active_kernels(), 5);
  std::vector<int> runs(12);
  std::vector<int> expected(12);
  bool in_step = true;
  kernels::with_team([&] {
    for (std::size_t job = 0; job < 5000; ++job) {
      const std::size_t tasks = job % (runs.size() + 1);
      kernels::parallel_tasks(tasks, 0, [&](std::size_t task, float*) {
        if (job % 64 == 0) std::this_thread::yield();
        ++runs[task];
      });
      for (std::size_t task = 0; task < tasks; ++task) ++expected[task];
      in_step = in_step && runs == expected;
    }
  });
  CHECK(in_step);
}

TEST_CASE("every thread flushes denormals inside a kernel, and the caller's mode returns afterwards") {
  const Machine machine(kernels::active_kernels(), 3);
  const Floats zeros(50000);
  Floats weight = zeros;
  Floats first(zeros.size(), 1.2e-38F);
  Floats second = zeros;
  adamw_update({}, weight, first, second, zeros);
  CHECK(same_bytes(first, zeros));

  const volatile float smallest = 1.2e-38F;
  CHECK(std::fpclassify(smallest / 2) == FP_SUBNORMAL);
}

TEST_CASE("a moment that decays to just below the least normal number is rounded up to it") {
  if (isa_name() == "baseline") return;
  // Their product is 2^-126 (1 - 2^-44).
  constexpr float kMoment = 0x1.000004p-126F;
  constexpr double kBeta = 0x1.fffff8p-1;
  const Floats zeros(37);
  Floats weight = zeros, first(zeros.size(), -kMoment), second(zeros.size(), kMoment);
  adamw_update({.beta1 = kBeta, .beta2 = kBeta}, weight, first, second, zeros);
  CHECK(first == Floats(zeros.size(), -0x1p-126F));
  CHECK(second == Floats(zeros.size(), 0x1p-126F));
}

TEST_CASE("the scalar logarithm, cosine and sine are as accurate as they say") {
  double log_error = 0;
  double circle_error = 0;
  for (int i = 0; i <= 10000; ++i) {
    const double turns = i / 10000.0;
    const double x = std::exp(80 * (turns - 0.5));
    log_error = std::max(log_error, std::abs(kernels::portable_log(x) - std::log(x)));
    const kernels::CosSin point = kernels::portable_cos_sin(turns);
    const double angle = 2 * std::numbers::pi * turns;
    circle_error = std::max(circle_error, std::hypot(point.cos - std::cos(angle), point.sin - std::sin(angle)));
  }
  CHECK(log_error < 1e-12);
  CHECK(circle_error < 1e-10);
  CHECK(kernels::portable_log(1) == 0);
  CHECK(std::isnan(kernels::portable_log(NAN)));
}

}  // namespace
}  // namespace ckpt::testing
