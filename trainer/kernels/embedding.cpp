#include "trainer/kernels/embedding.h"

#include "trainer/kernels/kernel_set.h"
#include "trainer/kernels/linear.h"

namespace ckpt {

using namespace kernels;

void embedding_forward(std::span<const std::int32_t> tokens, std::size_t seq, std::size_t channels,
                       const Weights& token_table, const float* position_table, float* out) {
  parallel_ranges(tokens.size(), 1, channels, [&](Range rows) {
    for (std::size_t row = rows.begin; row < rows.end; ++row) {
      const std::size_t first = static_cast<std::size_t>(tokens[row]) * channels;
      float* const sum = out + row * channels;
      active_kernels().widen(token_table, {first, first + channels}, sum);
      if (position_table != nullptr)
        active_kernels().add(sum, position_table + row % seq * channels, sum, {0, channels});
    }
  });
}

void embedding_backward_tokens(std::span<const std::int32_t> tokens, std::size_t channels, const float* d_out,
                               float* d_token_table, std::optional<std::uint64_t> padding) {
  // Cut by channels, since rows with the same token add to the same place.
  parallel_ranges(channels, kGroup, tokens.size(), [&](Range cols) {
    for (std::size_t row = 0; row < tokens.size(); ++row) {
      if (static_cast<std::uint64_t>(tokens[row]) == padding) continue;
      float* const sum = d_token_table + static_cast<std::size_t>(tokens[row]) * channels;
      active_kernels().add(sum, d_out + row * channels, sum, cols);
    }
  });
}

void embedding_backward_positions(std::size_t batch, std::size_t seq, std::size_t channels, const float* d_out,
                                  float* d_position_table) {
  // The table is a bias on each whole sequence.
  linear_backward_bias({.rows = batch, .inputs = 0, .outputs = seq * channels}, d_out, d_position_table);
}

}  // namespace ckpt
