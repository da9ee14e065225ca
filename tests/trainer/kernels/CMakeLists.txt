add_library(ckpt_kernel_test_support STATIC plain_lanes.cpp reference.cpp support.cpp)
target_link_libraries(ckpt_kernel_test_support PUBLIC ckpt_kernels ckpt_test_main)

ckpt_test(
  kernels_test
  SOURCES attention_test.cpp elementwise_test.cpp linear_test.cpp norm_test.cpp runtime_test.cpp
  LIBRARIES ckpt_kernel_test_support)
