add_subdirectory(kernels)
add_subdirectory(model)
ckpt_test(data_test SOURCES data/loader_test.cpp sampler_test.cpp LIBRARIES ckpt_trainer)

add_library(faults MODULE faults.cpp)
set_target_properties(faults PROPERTIES LIBRARY_OUTPUT_DIRECTORY ${PROJECT_BINARY_DIR}/tests)
target_link_libraries(faults PRIVATE ${CMAKE_DL_LIBS})
