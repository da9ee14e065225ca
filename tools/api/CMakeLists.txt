add_library(ckpt_api OBJECT binding.cpp ckpt.cpp)
target_link_libraries(ckpt_api PUBLIC ckpt_verify)

# Shared, so that whoever uses it needs none of our development packages.
add_library(ckpt SHARED $<TARGET_OBJECTS:ckpt_api>)
target_link_libraries(ckpt PRIVATE ckpt_verify)
target_compile_features(ckpt PUBLIC cxx_std_20)
target_include_directories(ckpt INTERFACE $<INSTALL_INTERFACE:include>)
set_target_properties(ckpt PROPERTIES VERSION ${PROJECT_VERSION} SOVERSION ${PROJECT_VERSION_MAJOR}.${PROJECT_VERSION_MINOR})
