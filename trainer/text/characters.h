// Whole UTF-8 characters from bytes that come in pieces, as a model's tokens do.
#pragma once

#include <string>
#include <string_view>
#include <utility>

namespace ckpt {

// The longest start of a character that then goes wrong becomes one U+FFFD, as in Python and Rust.
class CharacterStream {
 public:
  // The characters that are complete with these bytes.
  [[nodiscard]] std::string add(std::string_view bytes) {
    std::string whole;
    for (const char byte : bytes) {
      if (!started_.empty() && !continues(byte)) whole += finish();
      started_ += byte;
      if (length() == 0) whole += finish();
      if (!started_.empty() && started_.size() == length()) whole += std::exchange(started_, {});
    }
    return whole;
  }

  [[nodiscard]] std::string finish() { return std::exchange(started_, {}).empty() ? "" : "\xef\xbf\xbd"; }

 private:
  [[nodiscard]] unsigned char lead() const { return started_.front(); }

  [[nodiscard]] std::size_t length() const {
    return lead() < 0x80 ? 1 : lead() < 0xc2 ? 0 : lead() < 0xe0 ? 2 : lead() < 0xf0 ? 3 : lead() < 0xf5 ? 4 : 0;
  }

  // The second byte's range rules out overlong forms, surrogates and all beyond U+10FFFF.
  [[nodiscard]] bool continues(unsigned char byte) const {
    const unsigned char first = started_.size() == 1 ? lead() : 0;
    return byte >= (first == 0xe0   ? 0xa0
                    : first == 0xf0 ? 0x90
                                    : 0x80) &&
           byte <= (first == 0xed   ? 0x9f
                    : first == 0xf4 ? 0x8f
                                    : 0xbf);
  }

  std::string started_;
};

}  // namespace ckpt
