#include "trainer/kernels/attention.h"

#include <doctest/doctest.h>

#include "tests/trainer/kernels/reference.h"

namespace ckpt::testing {
namespace {

void check_attention(const AttentionShape& shape, float scale, double tolerance) {
  INFO(shape.batch, " x ", shape.seq, ", ", shape.heads, " heads of ", shape.head_size);
  const Floats qkv = random_floats(shape.batch * shape.seq * shape.qkv_width(), 1, scale);
  const Floats d_out = random_floats(shape.batch * shape.seq * shape.out_width(), 2);
  std::vector<Doubles> expected = reference::attention(shape, widen(qkv), widen(d_out));
  const double* const last = expected[0].data() + (shape.seq - 1) * shape.out_width();
  expected.push_back(Doubles(last, last + shape.out_width()));

  const auto compute = [&] {
    std::vector out{unwritten(d_out.size()), unwritten(qkv.size()), unwritten(shape.out_width())};
    Floats statistics = unwritten(shape.batch * shape.heads * attention_statistics_floats(shape.seq));
    const Attention op{shape, qkv.data(), out[0].data(), statistics.data()};
    attention_forward(op);
    attention_backward(op, d_out.data(), out[1].data());
    attention_last_position(shape, qkv.data(), out[2].data());
    return out;
  };
  check_kernel(compute, expected, tolerance);
}

TEST_CASE("attention matches its reference for any length and head size") {
  for (const AttentionShape& shape :
       {AttentionShape{1, 1, 1, 1}, {3, 7, 2, 5}, {3, 64, 3, 32}, {2, 33, 3, 17}, {1, 101, 1, 70}, {1, 259, 2, 6}}) {
    check_attention(shape, 2, 2e-6);
  }
}

TEST_CASE("query heads can share keys and values") { check_attention({2, 37, 6, 12, 2}, 2, 2e-6); }

// Scores reach several hundred, so their own rounding error is near 1e-5.
TEST_CASE("attention survives scores whose exponential overflows") { check_attention({1, 50, 2, 16}, 15, 1e-4); }

}  // namespace
}  // namespace ckpt::testing
