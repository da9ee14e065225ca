// Highway compiles this file once for each instruction set.
#include <algorithm>
#include <array>
#include <cmath>
#include <cstring>
#include <limits>
#include <utility>

#include "trainer/kernels/kernel_set.h"
#include "trainer/kernels/scalar_math.h"

// The baseline is compiled even where every processor has more. Later versions of Highway call the NEON that all have
// NEON_WITHOUT_AES, which is the next bit; the kernels use no AES.
#define HWY_COMPILE_ALL_ATTAINABLE
#define HWY_DISABLED_TARGETS (~(HWY_AVX3 | HWY_AVX2 | HWY_NEON | HWY_NEON << 1 | HWY_EMU128 | HWY_SCALAR))
#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "trainer/kernels/targets.cpp"
#include <hwy/foreach_target.h>
#include <hwy/highway.h>

#undef CKPT_TARGET
#define CKPT_TARGET HWY_NAMESPACE

HWY_BEFORE_NAMESPACE();
#include "trainer/kernels/vector/highway-inl.h"
// The kernels come after the operations that they are written in.
#include "trainer/kernels/vector/kernels-inl.h"
#if HWY_TARGET == HWY_AVX3
#include "trainer/kernels/vector/avx512_bf16-inl.h"
#endif
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace ckpt::kernels {

// The compiler asks the processor, so that a program needs only Highway's headers. Its library, as conda-forge builds
// it, wants a newer libgcc than the wheel's oldest systems have.
#if HWY_ARCH_X86
const KernelSet* avx2_kernels() {
  __builtin_cpu_init();
  const bool supported =
      __builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma") && __builtin_cpu_supports("bmi2");
  return supported ? HWY_CHOOSE_AVX2(kKernels) : nullptr;
}

const KernelSet* avx512_kernels() {
  const bool supported = avx2_kernels() != nullptr && __builtin_cpu_supports("avx512vl") &&
                         __builtin_cpu_supports("avx512dq") && __builtin_cpu_supports("avx512bw");
  return supported ? HWY_CHOOSE_AVX3(kKernels) : nullptr;
}
#else
const KernelSet* avx2_kernels() { return nullptr; }
const KernelSet* avx512_kernels() { return nullptr; }
#endif

const KernelSet* avx512_bf16_kernels() {
#if HWY_TARGETS & HWY_AVX3
  if (avx512_kernels() != nullptr && __builtin_cpu_supports("avx512bf16")) return &N_AVX3::kBf16Kernels;
#endif
  return nullptr;
}

#ifdef HWY_NEON_WITHOUT_AES
const KernelSet* neon_kernels() { return HWY_CHOOSE_NEON_WITHOUT_AES(kKernels); }
#else
const KernelSet* neon_kernels() { return HWY_CHOOSE_NEON(kKernels); }
#endif
const KernelSet* baseline_kernels() { return HWY_CHOOSE_FALLBACK(kKernels); }

}  // namespace ckpt::kernels
#endif
