// It includes no inline function that another file has too: the linker might keep this copy, with its AVX2.
#include "format/file/digest_avx2.h"

#define XXH_INLINE_ALL
#include <xxhash.h>

namespace ckpt {

void xxh3_avx2(const void* bytes, std::size_t count, std::uint64_t& low, std::uint64_t& high) {
  const XXH128_hash_t hash = XXH3_128bits(bytes, count);
  low = hash.low64;
  high = hash.high64;
}

void xxh3_update_avx2(void* state, const void* bytes, std::size_t count) {
  XXH3_128bits_update(static_cast<XXH3_state_t*>(state), bytes, count);
}

}  // namespace ckpt
