#include "format/file/digest.h"

#include <xxhash.h>

#include <cstring>
#include <new>

#include "format/base/text.h"
#include "format/file/digest_avx2.h"

namespace ckpt {
namespace {

Digest canonical(XXH128_hash_t hash) {
  XXH128_canonical_t bytes;
  XXH128_canonicalFromHash(&bytes, hash);
  Digest digest;
  std::memcpy(digest.data(), bytes.digest, digest.size());
  return digest;
}

bool has_avx2() {
#ifdef __x86_64__
  return __builtin_cpu_supports("avx2");
#else
  return false;
#endif
}

}  // namespace

Digest digest_of(std::span<const std::byte> bytes) {
  if (!has_avx2()) return canonical(XXH3_128bits(bytes.data(), bytes.size()));
  XXH128_hash_t hash{};
  xxh3_avx2(bytes.data(), bytes.size(), hash.low64, hash.high64);
  return canonical(hash);
}

std::string digest_text(const Digest& digest) {
  return to_hex({reinterpret_cast<const char*>(digest.data()), digest.size()});
}

std::optional<Digest> parse_digest(std::string_view text) {
  Digest digest;
  const std::optional<std::string> bytes = from_hex(text);
  if (!bytes || bytes->size() != digest.size() || to_hex(*bytes) != text) return std::nullopt;
  std::memcpy(digest.data(), bytes->data(), digest.size());
  return digest;
}

Hasher::Hasher() : state_(XXH3_createState(), [](XXH3_state_s* state) { XXH3_freeState(state); }) {
  if (!state_) throw std::bad_alloc();
  XXH3_128bits_reset(state_.get());
}

Hasher& Hasher::add(std::span<const std::byte> bytes) {
  if (bytes.empty()) return *this;
  if (has_avx2()) {
    xxh3_update_avx2(state_.get(), bytes.data(), bytes.size());
  } else {
    XXH3_128bits_update(state_.get(), bytes.data(), bytes.size());
  }
  return *this;
}

Digest Hasher::digest() const { return canonical(XXH3_128bits_digest(state_.get())); }

}  // namespace ckpt
