#include "trainer/kernels/attention.h"

#include <bit>

#include "trainer/kernels/kernel_set.h"

namespace ckpt {

using namespace kernels;

namespace {

// Calls body(sequence, head, scratch). Short heads go to a thread in runs, since neighbours share cache lines and
// pages.
template <class Body>
void for_each_head(const AttentionShape& shape, std::size_t heads, const Body& body) {
  constexpr std::size_t kLongSequence = 256;
  const std::size_t count = shape.batch * heads;
  const std::size_t worth = parts_worth(count * shape.seq * shape.head_size);
  const std::size_t tasks = shape.seq >= kLongSequence ? count : std::min(count, worth);
  parallel_tasks(tasks, attention_scratch_floats(shape), [&](std::size_t task, float* scratch) {
    const Range range = split(count, 1, tasks, task);
    for (std::size_t i = range.begin; i < range.end; ++i) body(i / heads, i % heads, scratch);
  });
}

}  // namespace

std::size_t attention_statistics_floats(std::size_t seq) { return 2 * round_up(seq, kQueryTile); }

void attention_forward(const Attention& op) {
  for_each_head(op.shape, op.shape.heads, [&](std::size_t sequence, std::size_t head, float* scratch) {
    active_kernels().in(op.precision).attention_forward(op, sequence, head, scratch);
  });
}

void attention_backward(const Attention& op, const float* d_out, float* d_qkv) {
  for_each_head(op.shape, op.shape.kv_heads, [&](std::size_t sequence, std::size_t kv_head, float* scratch) {
    active_kernels().in(op.precision).attention_backward(op, d_out, d_qkv, sequence, kv_head, scratch);
  });
}

void attention_last_position(const AttentionShape& shape, const float* qkv, float* out) {
  // Asking for a power of two keeps a growing sequence from allocating at every position.
  parallel_tasks(shape.heads, std::bit_ceil(shape.seq), [&](std::size_t head, float* scratch) {
    active_kernels().attention_last(shape, qkv, out, head, scratch);
  });
}

}  // namespace ckpt
