add_library(ckpt_verify STATIC health.cpp summary.cpp validate.cpp)
target_link_libraries(ckpt_verify PUBLIC ckpt_format)
set_source_files_properties(health.cpp PROPERTIES COMPILE_OPTIONS -O3) # its scan must be vectorised
