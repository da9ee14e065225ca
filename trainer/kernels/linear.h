// A linear layer's three matrix products. Matrices are row-major, and no output may overlap an input.
#pragma once

#include <cstddef>

#include "trainer/kernels/precision.h"
#include "trainer/kernels/weights.h"

namespace ckpt {

// in[rows, inputs], weight[outputs, inputs], out[rows, outputs]; a gradient has the shape of what it belongs to.
struct LinearShape {
  std::size_t rows, inputs, outputs;
  std::size_t out_stride = outputs;  // floats from one row of `out` to the next
  Precision precision = Precision::f32;
};

// What happens to a sum before it leaves the cache. GELU and a residual exclude each other.
struct LinearExtras {
  const float* bias = nullptr;      // [outputs]
  const float* residual = nullptr;  // like out; added last
  bool gelu = false;                // the tanh form
  float* gelu_slope = nullptr;      // like out; receives GELU's derivative
};

// out = in * weight^T, summed in order of inputs.
void linear_forward(const LinearShape& shape, const float* in, const Weights& weight, float* out,
                    const LinearExtras& extras = {});

// The same for one row, at the speed of reading the weights. It sums in lanes, so its last bits differ.
void linear_forward_row(std::size_t inputs, std::size_t outputs, const float* in, const Weights& weight, float* out,
                        const LinearExtras& extras = {});

struct InputGradientExtras {
  const float* slope = nullptr;  // [rows, inputs]; multiplies the sum
  bool continues = false;        // the sum goes on from d_in, for an input that feeds several layers
};

// d_in = d_out * weight, summed in order of outputs.
void linear_backward_input(const LinearShape& shape, const float* d_out, const float* weight, float* d_in,
                           const InputGradientExtras& extras = {});

// d_weight = d_out^T * in, summed in order of rows. Given a d_bias, it does linear_backward_bias on the way.
void linear_backward_weight(const LinearShape& shape, const float* d_out, const float* in, float* d_weight,
                            float* d_bias = nullptr);

// d_bias[outputs] = the sum of d_out's rows, in order, and not rounded in either precision.
void linear_backward_bias(const LinearShape& shape, const float* d_out, float* d_bias);

}  // namespace ckpt
