add_library(ckpt_test_main STATIC support/main.cpp)
target_link_libraries(ckpt_test_main PUBLIC doctest::doctest)
target_compile_definitions(ckpt_test_main PUBLIC DOCTEST_CONFIG_SUPER_FAST_ASSERTS
                                          PRIVATE CKPT_SOURCE_DIR="${PROJECT_SOURCE_DIR}")
target_sources(ckpt_test_main PRIVATE support/files.cpp)

add_library(ckpt_test_disk STATIC support/disk.cpp)
target_link_libraries(ckpt_test_disk PUBLIC ckpt_format)

add_library(ckpt_kernel_test_support STATIC trainer/kernels/plain_lanes.cpp trainer/kernels/reference.cpp
                                            trainer/kernels/support.cpp)
target_link_libraries(ckpt_kernel_test_support PUBLIC ckpt_kernels ckpt_test_main)

add_library(faults MODULE trainer/train/faults.cpp)
set_target_properties(faults PROPERTIES LIBRARY_OUTPUT_DIRECTORY ${PROJECT_BINARY_DIR}/tests)
target_link_libraries(faults PRIVATE ${CMAKE_DL_LIBS})

# ckpt_test(NAME SOURCES glob... LIBRARIES target...) makes the program build/tests/NAME and registers it with CTest.
function(ckpt_test name)
  cmake_parse_arguments(PARSE_ARGV 1 arg "" "" "SOURCES;LIBRARIES")
  file(GLOB sources CONFIGURE_DEPENDS ${arg_SOURCES})
  add_executable(${name} ${sources})
  target_link_libraries(${name} PRIVATE ckpt_test_main ${arg_LIBRARIES})
  target_compile_options(${name} PRIVATE -O1)
  set_target_properties(${name} PROPERTIES RUNTIME_OUTPUT_DIRECTORY ${PROJECT_BINARY_DIR}/tests)
  add_test(NAME ${name} COMMAND ${name})
endfunction()

ckpt_test(format_test SOURCES format/base/*_test.cpp format/file/file_test.cpp format/view/*_test.cpp LIBRARIES ckpt_format)
ckpt_test(damage_test SOURCES format/file/damage_test.cpp LIBRARIES ckpt_test_disk)
target_compile_definitions(damage_test PRIVATE CKPT_VALID_CORPUS="${PROJECT_SOURCE_DIR}/specs/conformance/valid")
ckpt_test(run_test SOURCES format/run/*_test.cpp verify/handle_test.cpp verify/manager_test.cpp LIBRARIES ckpt_test_disk ckpt_verify)
ckpt_test(crash_test SOURCES format/run/crash/crash_test.cpp LIBRARIES ckpt_test_disk ckpt_verify)
ckpt_test(bucket_crash_test SOURCES format/run/crash/bucket_crash_test.cpp LIBRARIES ckpt_format)
ckpt_test(foreign_test SOURCES format/foreign/*_test.cpp tools/convert/*_test.cpp LIBRARIES ckpt_convert)
ckpt_test(verify_test SOURCES verify/health_test.cpp LIBRARIES ckpt_verify)
ckpt_test(kernels_test SOURCES trainer/kernels/*_test.cpp LIBRARIES ckpt_kernel_test_support)
ckpt_test(model_test SOURCES trainer/model/*_test.cpp LIBRARIES ckpt_model ckpt_kernel_test_support)
ckpt_test(data_test SOURCES trainer/data/*_test.cpp trainer/infer/*_test.cpp LIBRARIES ckpt_infer)
ckpt_test(api_test SOURCES tools/api/*_test.cpp LIBRARIES ckpt_library)
add_subdirectory(${PROJECT_SOURCE_DIR}/specs/proofs proofs)
if(CKPT_FUZZ)
  add_subdirectory(fuzz)
endif()
