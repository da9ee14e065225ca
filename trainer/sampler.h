#pragma once

#include <cstdint>
#include <string>

#include "trainer/data/vocabulary.h"
#include "trainer/model/decoder.h"

namespace ckpt {

// Draws `count` tokens after an end of text, as llm.c does, and moves `generator` (xorshift64*) on by one draw each.
// Past the decoder's positions it goes on from the last half of its window. The result may not be valid UTF-8.
[[nodiscard]] std::string sample_text(Decoder& decoder, const Vocabulary& vocabulary, std::uint64_t count,
                                      std::uint64_t& generator);

}  // namespace ckpt
