// Which instructions and how many threads the kernels use. Neither changes a byte of any result, except that the
// baseline, which has no fused multiply-add, rounds differently from the others.
#pragma once

#include <string_view>

#include "format/base/result.h"

namespace ckpt {

// Uses the best instruction set that this CPU has and that is no higher than `cap`: "avx512_bf16", "avx512", "avx2" or
// its equal "neon", "baseline", or empty for no cap. Until it is called there is no cap. No kernel may be running.
[[nodiscard]] Status select_isa(std::string_view cap);

// The same, with the value of CKPT_ISA.
[[nodiscard]] Status select_isa_from_environment();

// "avx512_bf16", "avx512", "avx2", "neon" or "baseline".
[[nodiscard]] std::string_view isa_name();

// 0 means OpenMP's default: OMP_NUM_THREADS, or else every core that the process may use.
void set_threads(int threads);
[[nodiscard]] int thread_count();

}  // namespace ckpt
