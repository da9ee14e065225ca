// XXH3 with 128 bits and no seed, most significant byte first, as `xxhsum -H2` prints it.
#pragma once

#include <array>
#include <cstddef>
#include <memory>
#include <optional>
#include <span>
#include <string>
#include <string_view>

struct XXH3_state_s;

namespace ckpt {

using Digest = std::array<std::byte, 16>;

[[nodiscard]] Digest digest_of(std::span<const std::byte> bytes);
[[nodiscard]] std::string digest_text(const Digest& digest);              // 32 lower-case hex digits
[[nodiscard]] std::optional<Digest> parse_digest(std::string_view text);  // exactly that form

// The digest of bytes that come in parts.
class Hasher {
 public:
  Hasher();
  Hasher& add(std::span<const std::byte> bytes);
  [[nodiscard]] Digest digest() const;

 private:
  std::unique_ptr<XXH3_state_s, void (*)(XXH3_state_s*)> state_;
};

}  // namespace ckpt
