// CKPT_ALSO_FOR_AVX2 compiles a function twice, and has the loader choose. The loader does so before ThreadSanitizer is
// ready, so under that, as on Arm, there is only the plain version.
#pragma once

#if defined(__SANITIZE_THREAD__) || !defined(__x86_64__)
#define CKPT_ALSO_FOR_AVX2
#elif defined(__has_feature)
#if __has_feature(thread_sanitizer)
#define CKPT_ALSO_FOR_AVX2
#endif
#endif

#ifndef CKPT_ALSO_FOR_AVX2
#define CKPT_ALSO_FOR_AVX2 __attribute__((target_clones("avx2", "default")))
#endif
