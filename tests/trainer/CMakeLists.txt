add_subdirectory(kernels)
add_subdirectory(model)
ckpt_test(data_test SOURCES data/loader_test.cpp LIBRARIES ckpt_trainer)
