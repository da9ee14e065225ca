add_library(ckpt_model STATIC activations.cpp config.cpp decoder.cpp gpt2.cpp init.cpp parameters.cpp torch_normal.cpp)
target_link_libraries(ckpt_model PUBLIC ckpt_format ckpt_kernels)
target_compile_options(ckpt_model PRIVATE -fno-math-errno -fopenmp-simd)
