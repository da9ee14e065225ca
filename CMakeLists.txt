cmake_minimum_required(VERSION 3.22)
project(ckpt VERSION 0.1.0 LANGUAGES CXX)

option(CKPT_TESTS "Build the tests and the proofs" OFF)
option(CKPT_WERROR "Treat warnings as errors" OFF)
option(CKPT_FUZZ "Build the libFuzzer targets (clang only)" OFF)
set(CKPT_SANITIZE "" CACHE STRING "Sanitizers to build with, such as address,undefined or thread")

include(cmake/Options.cmake)
include(cmake/Dependencies.cmake)

add_subdirectory(format)
add_subdirectory(verify)
add_subdirectory(trainer)
add_subdirectory(tools/api)
add_subdirectory(tools/bench)
add_subdirectory(tools/cli)
include(cmake/Install.cmake)

if(CKPT_TESTS)
  enable_testing()
  add_subdirectory(tests)
endif()
