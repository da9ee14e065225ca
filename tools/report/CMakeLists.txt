add_library(ckpt_report STATIC chart.cpp findings.cpp page.cpp)
target_link_libraries(ckpt_report PUBLIC ckpt_verify)
