add_library(ckpt_bench STATIC io.cpp matmul.cpp)
target_link_libraries(ckpt_bench PUBLIC ckpt_format PRIVATE ckpt_api ckpt_model)
