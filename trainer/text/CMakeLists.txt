add_library(ckpt_text STATIC merges.cpp pattern.cpp tokenizer.cpp tokenizer_json.cpp)
target_link_libraries(ckpt_text PUBLIC ckpt_format PRIVATE PkgConfig::pcre2)
