#include "trainer/data/dataset.h"

#include <fnmatch.h>
#include <glob.h>

#include <algorithm>
#include <cstring>
#include <numeric>

#include "format/file/frame.h"
#include "format/file/lookalike.h"
#include "format/foreign/llmc/header.h"
#include "format/io/files.h"
#include "format/layout/checked.h"

namespace ckpt {
namespace {

std::vector<std::string> matching_files(const std::string& pattern) {
  glob_t matches{};
  const int outcome = glob(pattern.c_str(), GLOB_NOSORT, nullptr, &matches);
  std::vector<std::string> names(matches.gl_pathv, matches.gl_pathv + (outcome == 0 ? matches.gl_pathc : 0));
  globfree(&matches);
  return names;
}

// Only what follows the last slash is a pattern.
Result<std::vector<std::string>> matching_keys(FileSystem& fs, const Path& pattern) {
  std::vector<std::string> keys;
  for (const std::string& name : CKPT_TRY(fs.list(folder_of(pattern)))) {
    if (fnmatch(pattern.filename().c_str(), name.c_str(), FNM_PERIOD) == 0) keys.push_back(folder_of(pattern) / name);
  }
  return keys;
}

Result<std::vector<Path>> expand(FileSystem& fs, const std::string& pattern) {
  const Entry entry = is_url(pattern) ? CKPT_TRY(fs.entry(pattern)) : fs.entry(pattern).value_or(Entry::none);
  if (entry != Entry::none) return std::vector<Path>{pattern};
  std::vector<std::string> names = is_url(pattern) ? CKPT_TRY(matching_keys(fs, pattern)) : matching_files(pattern);
  if (names.empty()) return fail(Code::NotFound, "no file matches {}", pattern);
  std::ranges::sort(names);
  return std::vector<Path>(names.begin(), names.end());
}

// Any bytes could be trained on, but these are surely a mistake.
Status check_is_text(std::string_view start) {
  const std::optional<std::uint32_t> magic = llmc_magic(start);
  const char* kind = magic == kLlmcModelMagic || start.starts_with(kMagic) ? "a model, for --init"
                     : magic == kChoicesMagic       ? "multiple choice, for `ckpt eval --hellaswag`"
                     : magic == kLlmcTokenizerMagic ? "a tokenizer, for --tokenizer"
                     : start.starts_with("\x1f\x8b") || start.starts_with("PK\x03\x04") ? "compressed: unpack it"
                     : looks_like_utf16(start)                                          ? "UTF-16: save it as UTF-8"
                     : not_a_checkpoint(start).value().code == Code::LfsPointer
                         ? "a Git LFS pointer: run `git lfs pull`"
                         : nullptr;
  if (kind != nullptr) return fail(Code::BadData, "this is neither text nor a token shard. It is {}.", kind);
  return {};
}

Result<TokenShard> open_shard(FileSystem& fs, const Path& path) {
  const std::unique_ptr<File> file = CKPT_TRY(fs.open(path, Access::read));
  const std::uint64_t size = CKPT_TRY(file->size());
  const std::string start = CKPT_TRY(read_start(*file, kSniffBytes));
  const bool wide = llmc_magic(start) == kLlmcWideShardMagic;
  if (!wide && llmc_magic(start) != kLlmcShardMagic) {
    CKPT_TRY(check_is_text(start));
    return TokenShard{path, 0, 1, size};
  }
  LlmcHeader header;
  CKPT_TRY(read_exact(*file, 0, std::as_writable_bytes(std::span(header))));
  if (header[1] != (wide ? kWideShardVersion : kShardVersion))
    return fail(Code::Unsupported, "this shard has the unknown version {}.", header[1].value());
  const TokenShard shard{path, sizeof header, wide ? 4U : 2U, header[2]};
  if (const std::uint64_t needed = shard.start + shard.width * shard.tokens; size != needed) {
    return fail(size < needed ? Code::Truncated : Code::TrailingBytes,
                "the shard has {} bytes, but its header's {} tokens need {}. Make or copy it again.", with_commas(size),
                with_commas(shard.tokens), with_commas(needed));
  }
  return shard;
}

// Widens tokens that lie packed at the end of `out`. Each is read before anything is written over it.
template <class Stored>
void widen(std::span<std::int32_t> out) {
  const std::byte* packed = std::as_bytes(out).last(out.size() * sizeof(Stored)).data();
  for (std::size_t index = 0; index < out.size(); ++index) {
    Stored token = 0;
    std::memcpy(&token, packed + index * sizeof token, sizeof token);
    out[index] = token;
  }
}

}  // namespace

std::uint64_t Dataset::tokens() const {
  return std::transform_reduce(shards.begin(), shards.end(), std::uint64_t{0}, std::plus(),
                               std::mem_fn(&TokenShard::tokens));
}

// Without its mark it shows by the zeros beside each Latin letter, which are valid UTF-8.
bool looks_like_utf16(std::string_view start) {
  if (start.starts_with("\xff\xfe") || start.starts_with("\xfe\xff")) return true;
  std::array<std::size_t, 2> zeros{};
  for (std::size_t index = 0; index < start.size(); ++index) zeros[index % 2] += start[index] == '\0' ? 1 : 0;
  return std::min(zeros[0], zeros[1]) == 0 && std::max(zeros[0], zeros[1]) > 1 + start.size() / 4;
}

std::string absolute_pattern(const std::string& pattern) {
  std::error_code ignored;
  if (pattern.starts_with('/') || is_url(pattern) || std::filesystem::exists(pattern, ignored))
    return absolute_path(pattern);
  std::string folder;
  for (const char byte : std::filesystem::current_path().string()) {
    if (std::strchr("*?[\\", byte) != nullptr) folder += '\\';
    folder += byte;
  }
  return Path(folder) / pattern;
}

Result<Dataset> open_dataset(FileSystem& fs, const std::vector<std::string>& patterns) {
  Dataset data;
  for (const std::string& pattern : patterns) {
    const std::vector<Path> paths = CKPT_TRY(expand(fs, pattern));
    for (const Path& path : paths) {
      data.shards.push_back(CKPT_TRY(at(path.native(), open_shard(fs, path))));
      if (data.is_text() != (data.shards.back().width == 1)) {
        return fail(Code::BadData, "of {} and {}, one is text and the other a token shard. Narrow the pattern.",
                    data.shards.front().path.native(), path.native());
      }
    }
  }
  if (data.shards.empty()) return fail(Code::BadUsage, "no data was named.");
  return data;
}

Result<std::unique_ptr<File>> open_tokens(FileSystem& fs, const TokenShard& shard) {
  return shard.held ? nullptr : fs.open(shard.path, Access::read);
}

Status read_tokens(File* file, const TokenShard& shard, std::uint64_t first, std::uint64_t vocab,
                   std::span<std::int32_t> out) {
  const std::span<std::byte> packed = std::as_writable_bytes(out).last(out.size() * shard.width);
  if (shard.held) {
    std::ranges::copy(bytes_of(*shard.held).subspan(first * shard.width, packed.size()), packed.begin());
  } else {
    const Extent all{shard.start, shard.start + shard.tokens * shard.width};
    CKPT_TRY(file->read_part(all, all.begin + first * shard.width, packed));
  }
  if (shard.width == 1) widen<std::uint8_t>(out);
  if (shard.width == 2) widen<std::uint16_t>(out);
  const auto beyond = std::ranges::find_if(out, [&](std::uint32_t token) { return token >= vocab; });
  if (beyond == out.end()) return {};
  return at(shard.path.native(),
            fail(Code::BadData,
                 "the token at position {} is {}, beyond the model's vocabulary of {}. Use data from the model's own "
                 "tokenizer or, for a new model, a larger --vocab.",
                 with_commas(first + (beyond - out.begin())), static_cast<std::uint32_t>(*beyond), vocab));
}

Result<Digest> scan_dataset(FileSystem& fs, const Dataset& data, std::uint64_t vocab, const Work& work) {
  constexpr std::uint64_t kChunkTokens = 1 << 16;
  Hasher fingerprint;
  std::vector<std::vector<std::int32_t>> buffers(work.threads);
  for (const TokenShard& shard : data.shards) {
    const std::unique_ptr<File> file = CKPT_TRY(open_tokens(fs, shard));
    std::vector<Digest> chunks(units_in(shard.tokens, kChunkTokens));
    CKPT_TRY(parallel_for(chunks.size(), work, [&](std::uint64_t chunk, unsigned worker) {
      std::vector<std::int32_t>& tokens = buffers[worker];
      tokens.resize(std::min(kChunkTokens, shard.tokens - chunk * kChunkTokens));
      return read_tokens(file.get(), shard, chunk * kChunkTokens, vocab, tokens).map([&] {
        chunks[chunk] = digest_of(std::as_bytes(std::span(tokens)));
      });
    }));
    fingerprint.add(digest_of(std::as_bytes(std::span(chunks))));
  }
  return fingerprint.digest();
}

}  // namespace ckpt
