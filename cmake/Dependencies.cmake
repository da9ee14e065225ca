# Finds the libraries, and names at once all that are missing.
set(missing_in_debian "")
set(missing_in_conda "")

# ckpt_need(FOUND DEBIAN CONDA) notes a library's two package names unless the variable FOUND is true.
macro(ckpt_need found debian conda)
  if(NOT ${found})
    string(APPEND missing_in_debian " ${debian}")
    string(APPEND missing_in_conda " ${conda}")
  endif()
endmacro()

macro(ckpt_need_package name debian conda)
  find_package(${name} QUIET ${ARGN})
  ckpt_need(${name}_FOUND ${debian} ${conda})
endmacro()

macro(ckpt_need_module name module debian conda)
  if(PKG_CONFIG_FOUND)
    pkg_check_modules(${name} QUIET IMPORTED_TARGET ${module})
  endif()
  ckpt_need(${name}_FOUND ${debian} ${conda})
endmacro()

if(CMAKE_CXX_COMPILER_ID STREQUAL GNU AND CMAKE_CXX_COMPILER_VERSION VERSION_LESS 12)
  ckpt_need(compiler_is_new_enough g++-12 gxx_linux-64)
endif()
find_package(Threads REQUIRED)
ckpt_need_package(OpenMP libomp-dev llvm-openmp)
# Only its headers are used, and conda-forge's come without a CMake package.
find_path(Boost_INCLUDE_DIR boost/version.hpp)
ckpt_need(Boost_INCLUDE_DIR libboost-dev libboost-headers)
ckpt_need_package(fmt libfmt-dev fmt)
ckpt_need_package(nlohmann_json nlohmann-json3-dev nlohmann_json)
ckpt_need_package(tl-expected libexpected-dev cpp-expected)
ckpt_need_package(CLI11 libcli11-dev cli11)
ckpt_need_package(PkgConfig pkg-config pkg-config)
ckpt_need_module(xxhash libxxhash>=0.8 libxxhash-dev xxhash)
ckpt_need_module(hwy libhwy>=1.0.3 libhwy-dev libhwy)
ckpt_need_module(deflate libdeflate libdeflate-dev libdeflate)
ckpt_need_module(pcre2 libpcre2-8>=10.40 libpcre2-dev pcre2)
ckpt_need_module(utf8proc libutf8proc libutf8proc-dev libutf8proc)
ckpt_need_module(curl libcurl>=7.88 libcurl4-openssl-dev libcurl)
if(CKPT_PYTHON_MODULE)
  find_package(Python 3.10 QUIET COMPONENTS Interpreter Development.Module OPTIONAL_COMPONENTS Development.SABIModule)
  ckpt_need(Python_FOUND python3-dev python)
endif()
if(CKPT_TESTS)
  ckpt_need_package(doctest doctest-dev doctest)
endif()

if(missing_in_debian)
  message(FATAL_ERROR
          " Libraries or tools are missing, or too old. On Debian 12, Ubuntu 24.04 or later:\n"
          "     sudo apt-get install${missing_in_debian}\n"
          " On any Linux and without root, use the conda-forge environment of environment.yml, as docs/install.md shows.\n"
          " If you are in a conda environment already:\n"
          "     conda install -c conda-forge${missing_in_conda}")
endif()

add_library(boost_headers INTERFACE)
target_include_directories(boost_headers SYSTEM INTERFACE ${Boost_INCLUDE_DIR})
