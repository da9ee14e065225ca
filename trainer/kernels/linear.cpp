#include "trainer/kernels/linear.h"

#include <limits>

#include "trainer/kernels/isa.h"
#include "trainer/kernels/kernel_set.h"

namespace ckpt {

using namespace kernels;

namespace {

// A task's outputs are revisited for every block of depth, and this many columns of them stay in the last cache.
constexpr std::size_t kBlockCols = 1536;
// Packing a row of a, or a column of b, costs about as much as this many outputs.
constexpr std::size_t kRowPackCost = 10;
constexpr std::size_t kColPackCost = 5;

struct Grid {
  std::size_t row_parts, col_parts;
};

// The cut of the outputs that lets the busiest thread finish first. The summed axis is never cut.
Grid choose_grid(const Product& p, const KernelSet& set) {
  const std::size_t threads = parts_worth(p.rows * p.cols * divide_up(p.depth, kGroup));
  const std::size_t row_tiles = divide_up(p.rows, set.tile_rows);
  const std::size_t col_tiles = divide_up(p.cols, set.tile_cols);
  const Grid least{divide_up(p.rows, kBlockRows), divide_up(p.cols, kBlockCols)};
  Grid best = least;
  std::size_t best_cost = std::numeric_limits<std::size_t>::max();
  for (std::size_t down = least.row_parts; down < least.row_parts + threads && down <= row_tiles; ++down) {
    // Only the fewest columns of tasks, and the most that fit the same number of rounds, can be best.
    const std::size_t rounds = divide_up(down * least.col_parts, threads);
    for (const std::size_t wanted : {least.col_parts, rounds * threads / down, round_up(least.col_parts, threads)}) {
      const std::size_t across = std::min(wanted, col_tiles);
      const std::size_t rows = divide_up(row_tiles, down) * set.tile_rows;
      const std::size_t cols = divide_up(col_tiles, across) * set.tile_cols;
      const std::size_t cost = divide_up(down * across, threads) * (rows + kColPackCost) * (cols + kRowPackCost);
      if (cost < best_cost) {
        best = {down, across};
        best_cost = cost;
      }
    }
  }
  return best;
}

void multiply(Precision precision, const Product& p) {
  const KernelSet& set = active_kernels();
  const Grid grid = choose_grid(p, set);
  parallel_tasks(grid.row_parts * grid.col_parts, kProductScratchFloats, [&](std::size_t task, float* scratch) {
    const Range rows = split(p.rows, set.tile_rows, grid.row_parts, task / grid.col_parts);
    const Range cols = split(p.cols, set.tile_cols, grid.col_parts, task % grid.col_parts);
    set.in(precision).product(p, rows, cols, scratch);
  });
}

Product forward_product(const LinearShape& shape, const float* in, const Weights& weight, float* out,
                        const LinearExtras& extras) {
  const Finish plain = extras.residual != nullptr ? Finish::Add : Finish::Keep;
  return {.rows = shape.rows,
          .cols = shape.outputs,
          .depth = shape.inputs,
          .a = {in, shape.inputs, 1},
          .b = {weight, shape.inputs, 1},
          .out = out,
          .out_stride = shape.out_stride,
          .bias = extras.bias,
          .finish = extras.gelu ? Finish::Gelu : plain,
          .other = extras.residual,
          .slope = extras.gelu_slope};
}

}  // namespace

void linear_forward(const LinearShape& shape, const float* in, const Weights& weight, float* out,
                    const LinearExtras& extras) {
  multiply(shape.precision, forward_product(shape, in, weight, out, extras));
}

void linear_forward_row(std::size_t inputs, std::size_t outputs, const float* in, const Weights& weight, float* out,
                        const LinearExtras& extras) {
  const Product p = forward_product({1, inputs, outputs}, in, weight, out, extras);
  parallel_ranges(outputs, kGroup, inputs, [&](Range cols) { active_kernels().row_product(p, cols); });
}

void linear_backward_input(const LinearShape& shape, const float* d_out, const float* weight, float* d_in,
                           const InputGradientExtras& extras) {
  multiply(shape.precision, {.rows = shape.rows,
                             .cols = shape.inputs,
                             .depth = shape.outputs,
                             .a = {d_out, shape.out_stride, 1},
                             .b = {weight, 1, shape.inputs},
                             .out = d_in,
                             .out_stride = shape.inputs,
                             .finish = extras.slope != nullptr ? Finish::Multiply : Finish::Keep,
                             .other = extras.slope,
                             .continues = extras.continues});
}

void linear_backward_weight(const LinearShape& shape, const float* d_out, const float* in, float* d_weight,
                            float* d_bias) {
  multiply(shape.precision, {.rows = shape.outputs,
                             .cols = shape.inputs,
                             .depth = shape.rows,
                             .a = {d_out, 1, shape.out_stride},
                             .b = {in, 1, shape.inputs},
                             .out = d_weight,
                             .out_stride = shape.inputs,
                             .row_sums = d_bias});
}

void linear_backward_bias(const LinearShape& shape, const float* d_out, float* d_bias) {
  parallel_ranges(shape.outputs, kGroup, shape.rows,
                  [&](Range cols) { active_kernels().column_sums(d_out, shape.rows, shape.out_stride, cols, d_bias); });
}

}  // namespace ckpt
