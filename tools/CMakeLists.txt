ckpt_folder(convert ckpt_conventions ckpt_verify)
ckpt_folder(api ckpt_convert)
ckpt_folder(edit ckpt_conventions ckpt_verify)
ckpt_folder(why ckpt_verify)
ckpt_folder(report ckpt_why)
ckpt_folder(bench ckpt_api ckpt_model)

file(GLOB sources CONFIGURE_DEPENDS cli/*.cpp)
add_executable(ckpt_command ${sources})
target_link_libraries(ckpt_command PRIVATE ckpt_bench ckpt_convert ckpt_edit ckpt_report ckpt_train CLI11::CLI11)
set_source_files_properties(cli/main.cpp PROPERTIES COMPILE_DEFINITIONS CKPT_VERSION="${PROJECT_VERSION}")
set_target_properties(ckpt_command PROPERTIES OUTPUT_NAME ckpt RUNTIME_OUTPUT_DIRECTORY ${PROJECT_BINARY_DIR})

# Shared, so that whoever uses it needs none of our development packages. To Ninja, a target named `ckpt` would be
# the command's file.
set(exports ${CMAKE_CURRENT_SOURCE_DIR}/api/exports.map)
add_library(ckpt_library SHARED $<TARGET_OBJECTS:ckpt_api>)
target_link_libraries(ckpt_library PRIVATE ckpt_convert)
target_link_options(ckpt_library PRIVATE -Wl,--version-script=${exports})
target_compile_features(ckpt_library PUBLIC cxx_std_20)
target_include_directories(ckpt_library INTERFACE $<INSTALL_INTERFACE:include>)
set_target_properties(ckpt_library PROPERTIES OUTPUT_NAME ckpt EXPORT_NAME ckpt LINK_DEPENDS ${exports}
                      LIBRARY_OUTPUT_DIRECTORY api
                      VERSION ${PROJECT_VERSION} SOVERSION ${PROJECT_VERSION_MAJOR}.${PROJECT_VERSION_MINOR})

if(CKPT_PYTHON_MODULE)
  add_subdirectory(python)
endif()
