// All the vector code, and its table. The including file defines CKPT_TARGET and the operations of highway-inl.h.

// Each of these builds on those above it.
// clang-format off
#include "trainer/kernels/vector/loops-inl.h"
#include "trainer/kernels/vector/wide-inl.h"
#include "trainer/kernels/vector/math-inl.h"
#include "trainer/kernels/vector/slots-inl.h"
#include "trainer/kernels/vector/tile-inl.h"
#include "trainer/kernels/vector/packing-inl.h"
#include "trainer/kernels/vector/product-inl.h"
#include "trainer/kernels/vector/row_product-inl.h"
#include "trainer/kernels/vector/softmax-inl.h"
#include "trainer/kernels/vector/attention-inl.h"
#include "trainer/kernels/vector/elementwise-inl.h"
#include "trainer/kernels/vector/column_norm-inl.h"
#include "trainer/kernels/vector/row_norm-inl.h"
#include "trainer/kernels/vector/adamw-inl.h"
// clang-format on

namespace ckpt::kernels::CKPT_TARGET {

template <class Math>
constexpr ProductKernels product_kernels() {
  return {product<Math>, attend_head<Math>, attend_head_backward<Math>, multiply_add_burst<Math>};
}

template <class Bf16Math>
constexpr KernelSet kernels_with(std::string_view name) {
  return {
      .name = name,
      .tile_rows = kTileRows,
      .tile_cols = kTileCols,
      .f32 = product_kernels<InF32>(),
      .bf16 = product_kernels<Bf16Math>(),
      .row_product = row_product,
      .widen = widen,
      .narrow = narrow<Bf16Math>,
      .column_sums = column_sums,
      .attention_last = attend_from_last,
      .row_norm_forward = row_norm_forward,
      .row_norm_backward_input = row_norm_backward_input,
      .row_norm_backward_parameters = row_norm_backward_parameters,
      .column_norm_forward = column_norm_forward,
      .column_norm_backward = column_norm_backward,
      .follow_statistics = follow_statistics,
      .add = add,
      .swiglu_forward = swiglu_row,
      .swiglu_backward = swiglu_row_backward,
      .rotate = rotate_row,
      .softmax = softmax_row,
      .sum_of_squares = sum_of_squares,
      .adamw = adamw,
  };
}

constexpr KernelSet kKernels = kernels_with<EmulatedBf16>(kName);

}  // namespace ckpt::kernels::CKPT_TARGET
