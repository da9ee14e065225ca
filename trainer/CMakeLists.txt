add_subdirectory(kernels)
add_subdirectory(model)

add_library(
  ckpt_trainer STATIC
  checkpoint.cpp
  flags.cpp
  inputs.cpp
  loop.cpp
  sampler.cpp
  settings.cpp
  training.cpp
  data/dataset.cpp
  data/loader.cpp
  data/vocabulary.cpp
  model/import.cpp)
target_link_libraries(ckpt_trainer PUBLIC ckpt_model ckpt_verify)
