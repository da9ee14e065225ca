// The edits that compute new values.
#pragma once

#include "tools/edit/derived.h"

namespace ckpt::edit {

// To f64, f32, f16 or bf16, rounding to nearest. Reading fails with NonFinite if a finite value overflows.
void cast(Part& part, DType dtype);

enum class NewRows { zero, mean };

// A field of this dtype and shape with another number of rows. A new row is zero, or the mean of the old rows that are
// not all zero, which are read now.
[[nodiscard]] Result<Recipe> resized(Recipe old, DType dtype, const Shape& shape, std::uint64_t rows, NewRows fill);

}  // namespace ckpt::edit
