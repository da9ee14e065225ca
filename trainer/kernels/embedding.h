// Token and position embeddings. `tokens` is [batch, seq], and every token is a row of the token table.
#pragma once

#include <cstddef>
#include <cstdint>
#include <optional>
#include <span>

#include "trainer/kernels/weights.h"

namespace ckpt {

// out[b, t] = token_table[tokens[b, t]] + position_table[t], in rows of `channels` floats. The latter may be null.
void embedding_forward(std::span<const std::int32_t> tokens, std::size_t seq, std::size_t channels,
                       const Weights& token_table, const float* position_table, float* out);

// Adds d_out's rows, in order, to their tokens' rows of d_token_table, which already holds a tied head's gradient.
// Those of the padding token are left out.
void embedding_backward_tokens(std::span<const std::int32_t> tokens, std::size_t channels, const float* d_out,
                               float* d_token_table, std::optional<std::uint64_t> padding = {});

// Overwrites the first `seq` rows of d_position_table with the sum of d_out's sequences, in order.
void embedding_backward_positions(std::size_t batch, std::size_t seq, std::size_t channels, const float* d_out,
                                  float* d_position_table);

}  // namespace ckpt
