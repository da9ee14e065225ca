// From tokens to text, for samples.
#pragma once

#include <cstdint>
#include <string>
#include <string_view>
#include <vector>

#include "format/result.h"

namespace ckpt {

class Vocabulary {
 public:
  static constexpr std::uint64_t kMaxFileBytes = std::uint64_t{64} << 20;

  // Text as bytes.
  [[nodiscard]] static Vocabulary bytes();
  // Tokens that can only be shown as their numbers. The last one ends a text, as in GPT-2.
  [[nodiscard]] static Vocabulary numbers(std::uint64_t vocab);
  // The contents of an llm.c tokenizer file, version 1 or 2.
  [[nodiscard]] static Result<Vocabulary> parse(std::string_view file);

  [[nodiscard]] std::uint64_t size() const { return pieces_.size(); }
  [[nodiscard]] std::int32_t end_of_text() const { return end_of_text_; }
  // Whether token i is byte i, so that text can be read without encoding it.
  [[nodiscard]] bool starts_with_bytes() const;

  // It may be part of a UTF-8 character. A token without a piece is shown as <|number|>.
  [[nodiscard]] std::string piece(std::int32_t token) const;

 private:
  std::vector<std::string> pieces_;
  std::int32_t end_of_text_ = 0;
};

}  // namespace ckpt
