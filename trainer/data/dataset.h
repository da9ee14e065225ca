// Token files: llm.c's shards, or plain text whose bytes are the tokens. They stay on disk. Only the tokens of text
// that has been through a tokenizer are in memory.
#pragma once

#include <cstdint>
#include <memory>
#include <span>
#include <string>
#include <vector>

#include "format/base/parallel.h"
#include "format/file/digest.h"
#include "format/io/file_system.h"

namespace ckpt {

inline constexpr std::int32_t kByteEndOfText = 256;
inline constexpr std::uint64_t kByteVocab = 257;

inline constexpr std::uint32_t kShardVersion = 1, kWideShardVersion = 7;
inline constexpr std::uint32_t kChoicesMagic = 20240522;  // of llm.c's multiple-choice files

struct TokenShard {
  Path path;
  std::uint64_t start;  // of the tokens in the file
  std::uint64_t width;  // bytes a token: 1 for text, 2 or 4
  std::uint64_t tokens;
  std::shared_ptr<const std::string> held;  // the tokens, if they are in memory and not in the file
};

struct Dataset {
  std::vector<TokenShard> shards;  // never empty, and all text or none
  [[nodiscard]] bool is_text() const { return shards.front().width == 1; }
  [[nodiscard]] std::uint64_t tokens() const;
};

// From the start of a file.
[[nodiscard]] bool looks_like_utf16(std::string_view start);

// The same pattern, valid from any working directory.
[[nodiscard]] std::string absolute_pattern(const std::string& pattern);

// The files that each pattern matches, in byte order of their names. A pattern that is a file's name means that file.
// Only their headers are read.
[[nodiscard]] Result<Dataset> open_dataset(FileSystem& fs, const std::vector<std::string>& patterns);

// Reads every token once, and fails on the first that is not below `vocab`. The result is the data's fingerprint, which
// depends on the tokens and their division into shards, and not on names.
[[nodiscard]] Result<Digest> scan_dataset(FileSystem& fs, const Dataset& data, std::uint64_t vocab, const Work& work);

// Null for a shard in memory.
[[nodiscard]] Result<std::unique_ptr<File>> open_tokens(FileSystem& fs, const TokenShard& shard);

// Tokens [first, first + out.size()) of the shard, each of them below `vocab`.
[[nodiscard]] Status read_tokens(File* file, const TokenShard& shard, std::uint64_t first, std::uint64_t vocab,
                                 std::span<std::int32_t> out);

}  // namespace ckpt
