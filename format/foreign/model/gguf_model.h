// A GPT-2 or a Llama as llama.cpp describes and stores it.
#pragma once

#include <map>
#include <memory>
#include <string>

#include "format/file/source.h"
#include "format/foreign/model/architecture.h"

namespace ckpt::foreign {

inline constexpr const char* kGgufArchitectureKey = "general.architecture";

// Unsupported, with the key, for anything that we would compute otherwise.
[[nodiscard]] Result<ModelConfig> read_gguf_config(const Catalog& catalog);

// llama.cpp's name for one of model_tensors().
[[nodiscard]] std::string gguf_name(Arch arch, std::string_view name);

// Unsupported unless the storage holds plain floats, or blocks that decode_gguf knows.
[[nodiscard]] Status check_decodable(const Storage& storage);

// Storages by index, each with the rows of a head if llama.cpp has interleaved its rotary pairs, and else with 0.
using GgufStorages = std::map<std::size_t, std::uint64_t>;

// The same source, but these storages are f32 and have their rows in our order. It reads from the original.
[[nodiscard]] Result<std::unique_ptr<Source>> decode_gguf(const Source& source, GgufStorages storages);

}  // namespace ckpt::foreign
