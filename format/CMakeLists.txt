add_library(ckpt_format STATIC layout/dtype.cpp)
target_link_libraries(ckpt_format PUBLIC fmt::fmt tl::expected nlohmann_json::nlohmann_json Boost::headers
                                         Threads::Threads PRIVATE PkgConfig::xxhash)
