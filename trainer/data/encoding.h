// From text files to one shard of their tokens, in memory or on disk. Each file is encoded on its own, and is in memory
// meanwhile. Tokens take 16 bits if the vocabulary allows, and else 32.
#pragma once

#include "trainer/data/dataset.h"
#include "trainer/data/vocabulary.h"

namespace ckpt {

// The data itself, unless it is text and the vocabulary merges bytes.
[[nodiscard]] Result<Dataset> encode_dataset(FileSystem& fs, Dataset data, const Vocabulary& vocabulary,
                                             const Work& work);

struct ShardRequest {
  Path out;
  bool marks_files = false;  // with an end of text before each
  Path val;                  // if there is one, it takes the first `val_tokens`
  std::uint64_t val_tokens = 0;
};

// Writes llm.c's format, replacing nothing but a shard. A file appears whole or not at all. Returns the tokens in
// `out`.
[[nodiscard]] Result<std::uint64_t> write_shards(FileSystem& fs, const Dataset& text, const Vocabulary& vocabulary,
                                                 const ShardRequest& request, const Work& work);

}  // namespace ckpt
