add_library(
  ckpt_kernels STATIC
  adamw.cpp
  attention.cpp
  elementwise.cpp
  embedding.cpp
  isa.cpp
  linear.cpp
  norm.cpp
  parallel.cpp
  softmax.cpp
  targets.cpp)
target_link_libraries(ckpt_kernels PUBLIC ckpt_format PRIVATE PkgConfig::hwy OpenMP::OpenMP_CXX)
target_compile_options(ckpt_kernels PRIVATE -fno-math-errno)
set_source_files_properties(targets.cpp PROPERTIES SKIP_UNITY_BUILD_INCLUSION ON) # it includes itself
