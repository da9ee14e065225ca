cmake_minimum_required(VERSION 3.22)
project(own_buffers LANGUAGES CXX)

find_package(ckpt REQUIRED)
add_executable(own_buffers main.cpp)
target_link_libraries(own_buffers PRIVATE ckpt::ckpt)
