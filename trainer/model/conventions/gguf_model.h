// A model as llama.cpp describes and stores it.
#pragma once

#include <string>

#include "format/file/source.h"
#include "format/view/view.h"
#include "trainer/model/conventions/architecture.h"

namespace ckpt {

inline constexpr const char* kGgufArchitectureKey = "general.architecture";
// What each rotary frequency is divided by.
inline constexpr const char* kGgufScalingName = "rope_freqs.weight";

// Unsupported, with the key, for anything that we would compute otherwise.
[[nodiscard]] Result<ModelConfig> read_gguf_config(const Source& source);

// llama.cpp's name for one of model_tensors().
[[nodiscard]] std::string gguf_name(Arch arch, std::string_view name);

// A Llama's queries' or keys' matrix with its rows in our order: llama.cpp interleaves the rotary pairs of each head.
[[nodiscard]] View with_rotary_halves(View matrix, std::uint64_t head_rows);

}  // namespace ckpt
