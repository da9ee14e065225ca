add_executable(
  ckpt_command
  bench.cpp
  cat.cpp
  command.cpp
  convert.cpp
  destination.cpp
  diff.cpp
  edit.cpp
  eval.cpp
  fold.cpp
  generate.cpp
  inspect.cpp
  latest.cpp
  layout.cpp
  main.cpp
  output.cpp
  plan_json.cpp
  progress.cpp
  repair.cpp
  report.cpp
  rollback.cpp
  stats.cpp
  tokenize.cpp
  train.cpp
  validate.cpp)
target_link_libraries(ckpt_command PRIVATE ckpt_bench ckpt_edit ckpt_report ckpt_trainer CLI11::CLI11)
set_source_files_properties(main.cpp PROPERTIES COMPILE_DEFINITIONS CKPT_VERSION="${PROJECT_VERSION}")
set_target_properties(ckpt_command PROPERTIES OUTPUT_NAME ckpt RUNTIME_OUTPUT_DIRECTORY ${PROJECT_BINARY_DIR})
