cmake_minimum_required(VERSION 3.22)
project(mpi_engine LANGUAGES CXX)

find_package(ckpt REQUIRED)
set(MPI_CXX_SKIP_MPICXX ON)
find_package(MPI REQUIRED)
add_executable(mpi_engine main.cpp)
target_link_libraries(mpi_engine PRIVATE ckpt::ckpt MPI::MPI_CXX)
