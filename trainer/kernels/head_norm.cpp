#include "trainer/kernels/head_norm.h"

#include "trainer/kernels/kernel_set.h"
#include "trainer/kernels/linear.h"

namespace ckpt {

using namespace kernels;

namespace {

// All of qkv, with every head as a group.
NormPass pass_over_heads(const HeadNorm& op) {
  const std::size_t rows = op.shape.batch * op.shape.seq;
  const std::size_t heads = op.shape.heads + 2 * op.shape.kv_heads;
  return {.rows = rows,
          .cols = op.shape.qkv_width(),
          .groups = heads,
          .centres = false,
          .eps = op.eps,
          .in = op.in,
          .mean = op.statistics,
          .inverse_deviation = op.statistics + rows * heads};
}

// Calls body(pass, offset in qkv) for the queries and for the keys of a row, each as a matrix [heads, head_size].
template <class Body>
void for_queries_and_keys(const HeadNorm& op, std::size_t row, const Body& body) {
  const NormPass all = pass_over_heads(op);
  const auto take = [&](std::size_t first, std::size_t heads, const float* weight) {
    const std::size_t head = row * all.groups + first;
    const std::size_t offset = head * op.shape.head_size;
    body({.rows = heads,
          .cols = op.shape.head_size,
          .centres = false,
          .eps = op.eps,
          .in = op.in + offset,
          .weight = weight,
          .out = op.out + offset,
          .mean = all.mean + head,
          .inverse_deviation = all.inverse_deviation + head},
         offset);
  };
  take(0, op.shape.heads, op.query_weight);
  take(op.shape.heads, op.shape.kv_heads, op.key_weight);
}

}  // namespace

void head_norm_forward(const HeadNorm& op) {
  const std::size_t width = op.shape.qkv_width();
  const std::size_t values = op.shape.value_offset(0);
  parallel_ranges(op.shape.batch * op.shape.seq, 1, width, [&](Range rows) {
    for (std::size_t row = rows.begin; row < rows.end; ++row) {
      for_queries_and_keys(op, row, [](const NormPass& pass, std::size_t) {
        active_kernels().row_norm_forward(pass, {0, pass.rows});
      });
      if (op.out != op.in) std::copy_n(op.in + row * width + values, width - values, op.out + row * width + values);
    }
  });
}

void head_norm_backward(const HeadNorm& op, const HeadNormGradients& gradients) {
  const AttentionShape& shape = op.shape;
  NormPass all = pass_over_heads(op);
  all.d_out = gradients.d_qkv;
  all.d_weight = gradients.by_column;
  if (gradients.d_query_weight != nullptr || gradients.d_key_weight != nullptr) {
    parallel_ranges(shape.value_offset(0), kGroup, all.rows,
                    [&](Range cols) { active_kernels().row_norm_backward_parameters(all, cols); });
  }
  const auto sum_heads = [&](std::size_t offset, std::size_t heads, float* d_weight) {
    if (d_weight != nullptr) linear_backward_bias({heads, 0, shape.head_size}, gradients.by_column + offset, d_weight);
  };
  sum_heads(0, shape.heads, gradients.d_query_weight);
  sum_heads(shape.key_offset(0), shape.kv_heads, gradients.d_key_weight);

  parallel_ranges(all.rows, 1, all.cols, [&](Range rows) {
    for (std::size_t row = rows.begin; row < rows.end; ++row) {
      for_queries_and_keys(op, row, [&](NormPass pass, std::size_t offset) {
        pass.d_out = pass.d_in = gradients.d_qkv + offset;
        active_kernels().row_norm_backward_input(pass, {0, pass.rows});
      });
    }
  });
}

}  // namespace ckpt
