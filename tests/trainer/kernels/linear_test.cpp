#include "trainer/kernels/linear.h"

#include <doctest/doctest.h>

#include <cmath>

#include "format/layout/floats.h"
#include "tests/trainer/kernels/reference.h"

namespace ckpt::testing {
namespace {

// Single elements, ragged tiles, and more than one block along each axis of each of the three products.
constexpr LinearShape kShapes[] = {{1, 1, 1},      {7, 5, 3},      {12, 32, 64}, {23, 49, 131},  {1069, 19, 35},
                                   {14, 531, 203}, {13, 18, 1571}, {5, 1553, 9}, {261, 48, 1063}};

struct Operands {
  explicit Operands(const LinearShape& s)
      : in(random_floats(s.rows * s.inputs, 1)),
        weight(random_floats(s.outputs * s.inputs, 2, 3 / std::sqrt(static_cast<float>(s.inputs)))),
        bias(random_floats(s.outputs, 3)),
        like_out(random_floats(s.rows * s.outputs, 4)),
        like_in(random_floats(in.size(), 5)) {}

  Floats in, weight, bias, like_out, like_in;
};

TEST_CASE("the forward product matches its reference, plain and with bias, residual and GELU") {
  for (const LinearShape& shape : kShapes) {
    INFO(shape.rows, " x ", shape.inputs, " x ", shape.outputs);
    const Operands x(shape);
    const Doubles plain = reference::linear(widen(x.in), widen(x.weight), shape.inputs);
    const Doubles biased = reference::linear(widen(x.in), widen(x.weight), shape.inputs, widen(x.bias));
    const auto compute = [&] {
      std::vector out(4, unwritten(plain.size()));
      linear_forward(shape, x.in.data(), x.weight.data(), out[0].data());
      linear_forward(shape, x.in.data(), x.weight.data(), out[1].data(),
                     {.bias = x.bias.data(), .residual = x.like_out.data()});
      linear_forward(shape, x.in.data(), x.weight.data(), out[2].data(),
                     {.bias = x.bias.data(), .gelu = true, .gelu_slope = out[3].data()});
      return out;
    };
    check_kernel(
        compute,
        {plain, reference::plus(biased, widen(x.like_out)), reference::gelu(biased), reference::gelu_slope(biased)},
        3e-6);
  }
}

TEST_CASE("both backward products and the bias's gradient match their references") {
  for (const LinearShape& shape : kShapes) {
    INFO(shape.rows, " x ", shape.inputs, " x ", shape.outputs);
    const Operands x(shape);
    const Doubles d_out = widen(x.like_out);
    const Doubles d_out_t = reference::transposed(d_out, shape.outputs);
    const Doubles d_in = reference::linear(d_out, reference::transposed(widen(x.weight), shape.inputs), shape.outputs);
    const Doubles d_bias = reference::linear(d_out_t, Doubles(shape.rows, 1), shape.rows);
    Doubles sloped = d_in;
    for (std::size_t i = 0; i < sloped.size(); ++i) sloped[i] *= x.like_in[i];
    const auto compute = [&] {
      std::vector out{unwritten(x.in.size()),   unwritten(x.in.size()),   unwritten(x.weight.size()),
                      unwritten(x.bias.size()), unwritten(x.bias.size()), x.like_in};
      linear_backward_input(shape, x.like_out.data(), x.weight.data(), out[0].data());
      linear_backward_input(shape, x.like_out.data(), x.weight.data(), out[1].data(), {.slope = x.like_in.data()});
      linear_backward_input(shape, x.like_out.data(), x.weight.data(), out[5].data(), {.continues = true});
      linear_backward_weight(shape, x.like_out.data(), x.in.data(), out[2].data(), out[4].data());
      linear_backward_bias(shape, x.like_out.data(), out[3].data());
      return out;
    };
    check_kernel(
        compute,
        {d_in, sloped, reference::linear(d_out_t, reference::transposed(widen(x.in), shape.inputs), shape.rows), d_bias,
         d_bias, reference::plus(d_in, widen(x.like_in))},
        3e-6);
  }
}

TEST_CASE("the product of one row matches its reference") {
  LinearShape shape{1, 203, 307};
  SUBCASE("in a ragged depth") {}
  SUBCASE("in whole groups") { shape.inputs = 208; }
  const Operands x(shape);
  const Doubles biased = reference::linear(widen(x.in), widen(x.weight), shape.inputs, widen(x.bias));
  const auto compute = [&] {
    std::vector out(2, unwritten(shape.outputs));
    linear_forward_row(shape.inputs, shape.outputs, x.in.data(), x.weight.data(), out[0].data(),
                       {.bias = x.bias.data(), .residual = x.like_out.data()});
    linear_forward_row(shape.inputs, shape.outputs, x.in.data(), x.weight.data(), out[1].data(),
                       {.bias = x.bias.data(), .gelu = true});
    return out;
  };
  check_kernel(compute, {reference::plus(biased, widen(x.like_out)), reference::gelu(biased)}, 5e-7);
}

TEST_CASE("weights of 16 bits give the very bytes of the same weights in f32") {
  for (const DType dtype : {DType::bf16, DType::f16}) {
    for (const LinearShape& shape : {LinearShape{7, 5, 3}, {13, 803, 75}, {9, 96, 211}}) {
      INFO(dtype_name(dtype), ": ", shape.rows, " x ", shape.inputs, " x ", shape.outputs);
      Operands x(shape);
      // The first output has nothing but the denormals of f16.
      for (std::size_t k = 0; k < shape.inputs; ++k) x.weight[k] *= 1e-5F;
      std::vector<std::uint16_t> narrow(x.weight.size());
      from_f32(dtype, x.weight, std::as_writable_bytes(std::span(narrow)));
      to_f32(dtype, std::as_bytes(std::span(narrow)), x.weight);
      const auto products = [&](const Weights& weights) {
        std::vector out{unwritten(x.like_out.size()), unwritten(shape.outputs)};
        linear_forward(shape, x.in.data(), weights, out[0].data());
        linear_forward_row(shape.inputs, shape.outputs, x.in.data(), weights, out[1].data());
        return out;
      };
      const auto compute = [&] {
        std::vector out = products({narrow.data(), dtype});
        CHECK(out == products(x.weight.data()));
        return out;
      };
      const Doubles expected = reference::linear(widen(x.in), widen(x.weight), shape.inputs);
      check_kernel(compute, {expected, Doubles(expected.begin(), expected.begin() + shape.outputs)}, 3e-6);
    }
  }
}

TEST_CASE("GELU is exact far from zero, and keeps NaN") {
  const Floats in{-1e6F, -30, 0, 30, 1e6F, NAN};
  const float one = 1;
  Floats out(in.size());
  Floats slope(in.size());
  linear_forward({in.size(), 1, 1}, in.data(), &one, out.data(), {.gelu = true, .gelu_slope = slope.data()});
  CHECK(std::isnan(out.back()));
  out.pop_back();
  slope.pop_back();
  CHECK(out == Floats{0, 0, 0, 30, 1e6F});
  CHECK(slope == Floats{0, 0, 0.5F, 1, 1});
}

}  // namespace
}  // namespace ckpt::testing
