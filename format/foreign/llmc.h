#pragma once

#include <memory>

#include "format/file/source.h"
#include "format/io/file_system.h"

namespace ckpt {

// An llm.c model file, version 3 (f32) or 5 (bf16), under llm.c's own names: each tensor stacks all layers, and `wte`
// has its padding rows. The metadata has max_seq_len, vocab_size, num_layers, num_heads, channels, padded_vocab_size.
[[nodiscard]] Result<std::unique_ptr<Source>> open_llmc_model(std::unique_ptr<File> file);

}  // namespace ckpt
