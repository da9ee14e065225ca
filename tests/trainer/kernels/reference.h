// The kernels as a textbook has them, in double precision. Matrices are row-major.
#pragma once

#include "tests/trainer/kernels/support.h"

namespace ckpt::testing::reference {

Doubles transposed(const Doubles& matrix, std::size_t cols);
// a[rows, depth] * b[cols, depth]^T + bias[cols], which may be empty.
Doubles linear(const Doubles& a, const Doubles& b, std::size_t depth, const Doubles& bias = {});
Doubles plus(Doubles a, const Doubles& b);

Doubles gelu(Doubles values);
Doubles gelu_slope(Doubles values);
Doubles softmax(Doubles row);
// The mean over the rows of logits[targets.size(), classes].
double cross_entropy(const Doubles& logits, std::span<const std::int32_t> targets);

Doubles layer_norm(const Doubles& in, const Doubles& weight, const Doubles& bias);

// out and d_qkv. With no d_out, the latter is zero.
std::vector<Doubles> attention(const AttentionShape& shape, const Doubles& qkv, Doubles d_out = {});

}  // namespace ckpt::testing::reference
