add_library(
  ckpt_kernels STATIC
  adamw.cpp
  attention.cpp
  embedding.cpp
  isa.cpp
  layer_norm.cpp
  linear.cpp
  parallel.cpp
  softmax.cpp
  targets.cpp)
target_link_libraries(ckpt_kernels PUBLIC ckpt_format PRIVATE PkgConfig::hwy OpenMP::OpenMP_CXX)
target_compile_options(ckpt_kernels PRIVATE -fno-math-errno)
# clang warns when a sanitizer keeps it from vectorising an `omp simd` loop.
set_source_files_properties(embedding.cpp PROPERTIES COMPILE_OPTIONS $<$<CXX_COMPILER_ID:Clang>:-Wno-pass-failed>)
