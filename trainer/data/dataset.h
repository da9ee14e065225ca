// Token files: llm.c's shards, or plain text whose bytes are the tokens. They stay on disk.
#pragma once

#include <cstdint>
#include <span>
#include <string>
#include <vector>

#include "format/file/digest.h"
#include "format/io/file_system.h"
#include "format/parallel.h"

namespace ckpt {

inline constexpr std::int32_t kByteEndOfText = 256;
inline constexpr std::uint64_t kByteVocab = 257;

struct Shard {
  Path path;
  std::uint64_t start;  // of the tokens in the file
  std::uint64_t width;  // bytes a token: 1 for text, 2 or 4
  std::uint64_t tokens;
};

struct Dataset {
  std::vector<Shard> shards;  // never empty, and all text or none
  [[nodiscard]] bool is_text() const { return shards.front().width == 1; }
  [[nodiscard]] std::uint64_t tokens() const;
};

// The same pattern, valid from any working directory.
[[nodiscard]] std::string absolute_pattern(const std::string& pattern);

// The files that each pattern matches, in byte order of their names. A pattern that is a file's name means that file.
// Only their headers are read.
[[nodiscard]] Result<Dataset> open_dataset(FileSystem& fs, const std::vector<std::string>& patterns);

// Reads every token once, and fails on the first that is not below `vocab`. The result is the data's fingerprint, which
// depends on the tokens and their division into shards, and not on names.
[[nodiscard]] Result<Digest> scan_dataset(FileSystem& fs, const Dataset& data, std::uint64_t vocab, const Work& work);

// Tokens [first, first + out.size()) of the shard, each of them below `vocab`.
[[nodiscard]] Status read_tokens(File& file, const Shard& shard, std::uint64_t first, std::uint64_t vocab,
                                 std::span<std::int32_t> out);

}  // namespace ckpt
