// Moments that AdamW cannot have produced. With m = (1 - b1) sum b1^k g_k and v = (1 - b2) sum b2^k g_k^2, and
// b1^2 < b2, the Cauchy-Schwarz inequality gives, whatever the gradients and the step:
//
//   |m| <= (1 - b1) / sqrt((1 - b2)(1 - b1^2 / b2)) x sqrt(v)
#pragma once

#include "format/file/examine.h"

namespace ckpt {

// Warns with ImpossibleMoments of pieces that break the bound. It allows for rounding and underflow in the moments' own
// dtype, and passes over storages whose betas are unknown. The source must outlive the result.
[[nodiscard]] MomentsCheck moment_check(const Source& source);

}  // namespace ckpt
