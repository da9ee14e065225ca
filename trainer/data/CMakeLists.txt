add_library(ckpt_data STATIC dataset.cpp encoding.cpp loader.cpp questions.cpp tokenizer_files.cpp vocabulary.cpp)
target_link_libraries(ckpt_data PUBLIC ckpt_text)
