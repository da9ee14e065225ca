execute_process(COMMAND ${Python_EXECUTABLE} -m nanobind --cmake_dir OUTPUT_VARIABLE nanobind_ROOT
                OUTPUT_STRIP_TRAILING_WHITESPACE)
find_package(nanobind CONFIG QUIET)
if(NOT nanobind_FOUND)
  message(FATAL_ERROR " nanobind is missing: ${Python_EXECUTABLE} -m pip install nanobind")
endif()

# It links no OpenMP, so the only runtime in the process is PyTorch's.
file(GLOB sources CONFIGURE_DEPENDS native/*.cpp)
nanobind_add_module(_native STABLE_ABI NB_SUPPRESS_WARNINGS ${sources}) # which takes effect from Python 3.12 on
get_target_property(runtime _native LINK_LIBRARIES)
list(FILTER runtime INCLUDE REGEX "^nanobind-static")
target_compile_options(${runtime} PRIVATE -w)
target_link_libraries(_native PRIVATE ckpt_convert)
target_link_options(_native PRIVATE -Wl,--exclude-libs,ALL)
set_source_files_properties(native/bridge.cpp PROPERTIES COMPILE_DEFINITIONS CKPT_VERSION="${PROJECT_VERSION}")

if(SKBUILD)
  install(TARGETS _native DESTINATION ckpt)
  install(TARGETS ckpt_command DESTINATION ${SKBUILD_SCRIPTS_DIR})
else()
  # build/python is the package as the tests import it, without installing.
  set(package ${PROJECT_BINARY_DIR}/python/ckpt)
  set_target_properties(_native PROPERTIES LIBRARY_OUTPUT_DIRECTORY ${package})
  file(MAKE_DIRECTORY ${package})
  file(GLOB modules CONFIGURE_DEPENDS RELATIVE ${CMAKE_CURRENT_SOURCE_DIR}/ckpt ckpt/*.py)
  foreach(module IN LISTS modules)
    file(CREATE_LINK ${CMAKE_CURRENT_SOURCE_DIR}/ckpt/${module} ${package}/${module} SYMBOLIC)
  endforeach()
endif()
