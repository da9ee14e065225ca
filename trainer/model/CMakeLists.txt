add_library(ckpt_model STATIC activations.cpp backward.cpp config.cpp decoder.cpp parameters.cpp torch_normal.cpp
                              transformer.cpp)
target_link_libraries(ckpt_model PUBLIC ckpt_format ckpt_kernels)
target_compile_options(ckpt_model PRIVATE -fno-math-errno -fopenmp-simd)
# clang warns when a sanitizer keeps it from vectorising an `omp simd` loop.
set_source_files_properties(torch_normal.cpp PROPERTIES COMPILE_OPTIONS $<$<CXX_COMPILER_ID:Clang>:-Wno-pass-failed>)
