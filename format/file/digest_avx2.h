// XXH3 compiled for AVX2. Not every build of the library has such code, and its plain code takes twice as long.
#pragma once

#include <cstddef>
#include <cstdint>

namespace ckpt {

void xxh3_avx2(const void* bytes, std::size_t count, std::uint64_t& low, std::uint64_t& high);
// `state` is the library's XXH3_state_t.
void xxh3_update_avx2(void* state, const void* bytes, std::size_t count);

}  // namespace ckpt
