add_subdirectory(kernels)
add_subdirectory(model)
