add_library(
  ckpt_format STATIC
  error.cpp
  parallel.cpp
  text.cpp
  layout/dtype.cpp
  layout/layout.cpp
  layout/plan.cpp
  file/arena.cpp
  file/state.cpp)
target_link_libraries(ckpt_format PUBLIC fmt::fmt tl::expected nlohmann_json::nlohmann_json Boost::headers
                                         Threads::Threads PRIVATE PkgConfig::xxhash)
