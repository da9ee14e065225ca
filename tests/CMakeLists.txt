find_package(doctest REQUIRED)

add_library(ckpt_test_main STATIC support/main.cpp)
target_link_libraries(ckpt_test_main PUBLIC doctest::doctest)
target_compile_definitions(ckpt_test_main PUBLIC DOCTEST_CONFIG_SUPER_FAST_ASSERTS
                                          PRIVATE CKPT_SOURCE_DIR="${PROJECT_SOURCE_DIR}")
target_sources(ckpt_test_main PRIVATE support/files.cpp)

add_library(ckpt_test_disk STATIC support/disk.cpp)
target_link_libraries(ckpt_test_disk PUBLIC ckpt_format)

# ckpt_test(NAME SOURCES file... LIBRARIES target...) makes the program build/tests/NAME and registers it with CTest.
function(ckpt_test name)
  cmake_parse_arguments(PARSE_ARGV 1 arg "" "" "SOURCES;LIBRARIES")
  add_executable(${name} ${arg_SOURCES})
  target_link_libraries(${name} PRIVATE ckpt_test_main ${arg_LIBRARIES})
  target_compile_options(${name} PRIVATE -O1)
  set_target_properties(${name} PROPERTIES RUNTIME_OUTPUT_DIRECTORY ${PROJECT_BINARY_DIR}/tests)
  add_test(NAME ${name} COMMAND ${name})
endfunction()

add_subdirectory(format)
add_subdirectory(verify)
add_subdirectory(trainer)
add_subdirectory(tools)
add_subdirectory(${PROJECT_SOURCE_DIR}/specs/proofs proofs)
if(CKPT_FUZZ)
  add_subdirectory(fuzz)
endif()
