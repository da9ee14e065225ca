// What the kernels need of the processor besides its vectors.
#pragma once

#include <cstdint>

#if defined(__x86_64__)
#include <xmmintrin.h>
#elif !defined(__aarch64__)
#error "ckpt runs on x86-64 and aarch64."
#endif

namespace ckpt::kernels {

#if defined(__x86_64__)

// All exceptions masked, rounding to nearest, and denormals as zeros going in (0x40) and coming out.
inline constexpr std::uint64_t kFlushingMode = _MM_MASK_MASK | _MM_FLUSH_ZERO_ON | 0x40;

inline std::uint64_t float_mode() { return _mm_getcsr(); }
inline void set_float_mode(std::uint64_t mode) { _mm_setcsr(mode); }
inline void pause_briefly() { _mm_pause(); }

#else

// The same, as the register FPCR says it.
inline constexpr std::uint64_t kFlushingMode = 1U << 24;

inline std::uint64_t float_mode() {
  std::uint64_t mode = 0;
  asm volatile("mrs %0, fpcr" : "=r"(mode));
  return mode;
}
inline void set_float_mode(std::uint64_t mode) { asm volatile("msr fpcr, %0" : : "r"(mode) : "memory"); }
// Most cores pass over `yield` at once, and this takes about as long as x86's pause.
inline void pause_briefly() { asm volatile("isb"); }

#endif

}  // namespace ckpt::kernels
