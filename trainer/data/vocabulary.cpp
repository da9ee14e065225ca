#include "trainer/data/vocabulary.h"

#include <algorithm>
#include <cstring>

#include "format/foreign/llmc_header.h"
#include "trainer/data/dataset.h"

namespace ckpt {

Vocabulary Vocabulary::bytes() {
  Vocabulary vocabulary;
  for (int byte = 0; byte < kByteEndOfText; ++byte) vocabulary.pieces_.emplace_back(1, static_cast<char>(byte));
  vocabulary.pieces_.emplace_back("<|endoftext|>");
  vocabulary.end_of_text_ = kByteEndOfText;
  return vocabulary;
}

Vocabulary Vocabulary::numbers(std::uint64_t vocab) {
  Vocabulary vocabulary;
  vocabulary.end_of_text_ = static_cast<std::int32_t>(vocab - 1);
  return vocabulary;
}

Result<Vocabulary> Vocabulary::parse(std::string_view file) {
  constexpr std::uint32_t kGpt2EndOfText = 50256;
  LlmcHeader header;
  if (llmc_magic(file) != kLlmcTokenizerMagic) {
    return fail(Code::Unsupported, "this is not an llm.c tokenizer file, the only kind that --tokenizer takes.");
  }
  const Failure cut = fail(Code::Truncated, "the tokenizer is truncated. Make or copy it again.");
  if (file.size() < sizeof header) return cut;
  std::memcpy(static_cast<void*>(header.data()), file.data(), sizeof header);
  file.remove_prefix(sizeof header);
  if (header[1] != 1 && header[1] != 2) {
    return fail(Code::Unsupported, "the tokenizer has the unknown version {}.", header[1].value());
  }
  Vocabulary vocabulary;
  while (vocabulary.size() < header[2]) {
    if (file.empty() || file.size() <= static_cast<unsigned char>(file.front())) return cut;
    vocabulary.pieces_.emplace_back(file.substr(1, static_cast<unsigned char>(file.front())));
    file.remove_prefix(1 + vocabulary.pieces_.back().size());
  }
  if (!file.empty()) return fail(Code::TrailingBytes, "the tokenizer has {} bytes after its last token.", file.size());
  const std::uint32_t end_of_text = header[1] == 1 ? kGpt2EndOfText : header[3].value();
  if (end_of_text >= vocabulary.size()) {
    return fail(Code::MalformedFile, "the tokenizer's end of text, {}, is none of its {} tokens.", end_of_text,
                vocabulary.size());
  }
  vocabulary.end_of_text_ = static_cast<std::int32_t>(end_of_text);
  return vocabulary;
}

bool Vocabulary::starts_with_bytes() const {
  const Vocabulary plain = bytes();
  return size() >= kByteEndOfText &&
         std::equal(pieces_.begin(), pieces_.begin() + kByteEndOfText, plain.pieces_.begin());
}

std::string Vocabulary::piece(std::int32_t token) const {
  return static_cast<std::uint64_t>(token) < size() ? pieces_[token] : fmt::format("<|{}|>", token);
}

}  // namespace ckpt
