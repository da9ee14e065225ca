add_library(ckpt_edit STATIC derived.cpp edit.cpp names.cpp options.cpp patchwork.cpp repair.cpp resize.cpp values.cpp)
target_link_libraries(ckpt_edit PUBLIC ckpt_verify)
