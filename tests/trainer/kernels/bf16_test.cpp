// Precision::bf16, bit for bit against its definition, on the CPU's own instructions and without them.
#include <doctest/doctest.h>

#include <bit>
#include <cmath>
#include <string>

#include "tests/trainer/kernels/reference.h"
#include "trainer/kernels/elementwise.h"
#include "trainer/kernels/linear.h"

namespace ckpt::testing {
namespace {

Floats rounded(Floats values) {
  for (float& value : values) value = rounded_to_bf16(value);
  return values;
}

// out[i, j] = start(i, j) + the sum of a(i, k) b(j, k), as precision.h has it.
Floats defined_product(std::size_t rows, std::size_t cols, std::size_t depth, kernels::Factor a, kernels::Factor b,
                       const std::function<float(std::size_t, std::size_t)>& start) {
  const auto term = [&](const kernels::Factor& factor, std::size_t i, std::size_t k) {
    return k < depth ? factor.data[i * factor.outer_stride + k * factor.depth_stride] : 0.0F;
  };
  Floats out(rows * cols);
  kernels::parallel_tasks(1, 0, [&](std::size_t, float*) {
    for (std::size_t i = 0; i < out.size(); ++i) {
      float sum = start(i / cols, i % cols);
      for (std::size_t k = 0; k < kernels::round_up(depth, 2); ++k) {
        sum = std::fma(term(a, i / cols, k ^ 1), term(b, i % cols, k ^ 1), sum);
      }
      out[i] = sum;
    }
  });
  return out;
}

// The baseline rounds each product before it is added, which shows only if that underflows.
void check_products(const LinearShape& shape, float scale, bool underflows = false) {
  const std::size_t rows = shape.rows, inputs = shape.inputs, outputs = shape.outputs;
  INFO(shape.rows, " x ", shape.inputs, " x ", shape.outputs);
  const Floats in = random_floats(rows * inputs, 1, scale), weight = random_floats(outputs * inputs, 2, scale);
  const Floats d_out = random_floats(rows * outputs, 3, scale), bias = random_floats(outputs, 4, scale * scale);
  const Floats before = random_floats(in.size(), 5, scale * scale);
  const Floats x = rounded(in), w = rounded(weight), d = rounded(d_out);
  Floats d_bias = unwritten(outputs);
  linear_backward_bias(shape, d_out.data(), d_bias.data());
  const std::vector expected{defined_product(rows, outputs, inputs, {x.data(), inputs, 1}, {w.data(), inputs, 1},
                                             [&](std::size_t, std::size_t j) { return bias[j]; }),
                             defined_product(rows, inputs, outputs, {d.data(), outputs, 1}, {w.data(), 1, inputs},
                                             [&](std::size_t i, std::size_t j) { return before[i * inputs + j]; }),
                             defined_product(outputs, inputs, rows, {d.data(), 1, outputs}, {x.data(), 1, inputs},
                                             [](std::size_t, std::size_t) { return 0.0F; }),
                             d_bias};

  std::vector sets = instruction_sets();
  if (underflows) sets.pop_back();
  sets.push_back(&sixteen_plain_lanes());
  for (const kernels::KernelSet* set : sets) {
    for (const int threads : {1, 3}) {
      INFO(std::string(set->name), " on ", threads);
      const Machine machine(*set, threads);
      std::vector out{unwritten(d_out.size()), before, unwritten(weight.size()), unwritten(bias.size())};
      linear_forward(shape, in.data(), weight.data(), out[0].data(), {.bias = bias.data()});
      linear_backward_input(shape, d_out.data(), weight.data(), out[1].data(), {.continues = true});
      linear_backward_weight(shape, d_out.data(), in.data(), out[2].data(), out[3].data());
      for (std::size_t i = 0; i < out.size(); ++i) CHECK_MESSAGE(same_bytes(out[i], expected[i]), "output ", i);
    }
  }
}

TEST_CASE("products in bf16 are the bytes that their definition gives") {
  // Odd depths, ragged tiles, and more than one block along each axis of each product.
  for (LinearShape shape : {LinearShape{1, 1, 1},
                            {7, 5, 3},
                            {24, 64, 96},
                            {23, 49, 131},
                            {1069, 19, 35},
                            {14, 531, 203},
                            {13, 18, 1571},
                            {5, 1553, 9}}) {
    shape.precision = Precision::bf16;
    check_products(shape, 1);
  }
}

TEST_CASE("a sum in bf16 is flushed after each term, as the instruction does it") {
  check_products({37, 41, 43, 43, Precision::bf16}, 0x1p-62F, true);
}

TEST_CASE("rounding to bf16 is to nearest even, flushes denormals, and keeps NaN") {
  Floats values;
  for (std::uint32_t upper = 0; upper <= 0xffff; ++upper) {
    for (const std::uint32_t lower : {0, 1, 0x7fff, 0x8000, 0x8001, 0xffff}) {
      values.push_back(std::bit_cast<float>(upper << 16 | lower));
    }
  }
  values.resize(values.size() + 6, 1.00390625F);  // a tail
  const Floats expected = rounded(values);
  for (const kernels::KernelSet* set : instruction_sets()) {
    INFO(std::string(set->name));
    const Machine machine(*set, 3);
    std::vector<Bf16> narrow(values.size());
    Floats wide = unwritten(values.size());
    narrow_to_bf16(values, narrow.data());
    widen_from_bf16(narrow.data(), wide);
    CHECK(std::ranges::equal(wide, expected, [](float a, float b) {
      return std::isnan(b) ? std::isnan(a) : std::bit_cast<std::uint32_t>(a) == std::bit_cast<std::uint32_t>(b);
    }));
  }
}

TEST_CASE("attention in bf16 is within bf16's rounding of its reference, and sees only rounded factors") {
  for (const AttentionShape& shape :
       {AttentionShape{1, 1, 1, 1}, {3, 7, 2, 5}, {2, 64, 2, 32}, {2, 33, 3, 17}, {1, 101, 1, 70}, {2, 37, 6, 12, 2}}) {
    INFO(shape.batch, " x ", shape.seq, ", ", shape.heads, " heads of ", shape.head_size);
    const Floats qkv = random_floats(shape.batch * shape.seq * shape.qkv_width(), 1, 2);
    const Floats d_out = random_floats(shape.batch * shape.seq * shape.out_width(), 2);
    const auto attend = [&](const Floats& in, const Floats& gradient) {
      std::vector out{unwritten(d_out.size()), unwritten(qkv.size())};
      Floats statistics = unwritten(shape.batch * shape.heads * attention_statistics_floats(shape.seq));
      const Attention op{shape, in.data(), out[0].data(), statistics.data(), Precision::bf16};
      attention_forward(op);
      attention_backward(op, gradient.data(), out[1].data());
      return out;
    };
    // One rounding is off by up to 2^-8, and a gradient passes two.
    check_kernel([&] { return attend(qkv, d_out); },
                 reference::attention(shape, widen(rounded(qkv)), widen(rounded(d_out))), 0x1p-7);
    CHECK(attend(qkv, d_out) == attend(rounded(qkv), rounded(d_out)));
  }
}

}  // namespace
}  // namespace ckpt::testing
