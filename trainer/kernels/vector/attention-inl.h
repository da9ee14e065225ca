// Causal attention for one head. Scores are held as [keys, kQueryTile], one query a lane, so a softmax runs down the
// keys in order and needs no sum across lanes.

namespace ckpt::kernels::CKPT_TARGET {

// Hands out consecutive parts of a task's scratch memory.
inline float* take(float*& scratch, std::size_t floats) {
  return std::exchange(scratch, scratch + round_up(floats, kGroup));
}

inline float score_scale(const AttentionShape& shape) { return 1.0F / std::sqrt(static_cast<float>(shape.head_size)); }

// to[head_size, kQueryTile] = from[queries, head_size]^T, with zeros in the spare lanes.
inline void queries_to_lanes(const float* from, std::size_t stride, std::size_t queries, std::size_t head_size,
                             float* to) {
  if (queries < kQueryTile) std::fill_n(to, head_size * kQueryTile, 0.0F);
  transpose(from, stride, queries, head_size, to, kQueryTile);
}

// The same as slots along the head, which pass through rows[queries, head_size].
template <class Math>
void queries_to_slots(const float* from, std::size_t stride, std::size_t queries, std::size_t head_size, float* rows,
                      float* to) {
  if constexpr (Math::kTerms == 1) return queries_to_lanes(from, stride, queries, head_size, to);
  slots_along<Math>(from, stride, queries, head_size, rows, head_size);
  queries_to_lanes(rows, head_size, queries, slots_for<Math>(head_size), to);
}

// out[keys, kQueryTile] = rows[keys, head_size] * lanes[head_size, kQueryTile], with slots along the head.
template <class Math>
void match_keys(const float* rows, Range keys, std::size_t head_size, const float* lanes, float* out) {
  const std::size_t slots = slots_for<Math>(head_size);
  const Factor a{rows + keys.begin * slots, slots, 1};
  multiply_tiles<Math>({slots, a, lanes, kQueryTile, kZeros.data(), 0, out, kQueryTile}, keys.size(), kQueryTile);
}

// out[head_size, kQueryTile] += rows[keys, head_size]^T * weights[keys, kQueryTile], from zero at key 0. The rows are
// slots across the keys, and the weights become such in spare[kKeyTile, kQueryTile].
template <class Math>
void mix_keys(const float* rows, Range keys, std::size_t head_size, const float* weights, float* spare, float* out) {
  if constexpr (Math::kTerms != 1) {
    slots_across<Math>(weights, kQueryTile, keys.size(), kQueryTile, spare, kQueryTile);
    weights = spare;
  }
  const Factor a{rows + keys.begin / Math::kTerms * head_size, 1, head_size};
  const bool fresh = keys.begin == 0;
  multiply_tiles<Math>({slots_for<Math>(keys.size()), a, weights, kQueryTile, fresh ? kZeros.data() : out,
                        kQueryTile * !fresh, out, kQueryTile},
                       head_size, kQueryTile);
}

// Sets scores[keys, kQueryTile] to minus infinity where the key comes after the query.
inline void mask_future(float* scores, Range keys, std::size_t first_query) {
  for (std::size_t key = std::max(keys.begin, first_query + 1); key < keys.end; ++key) {
    float* const row = scores + (key - keys.begin) * kQueryTile;
    const auto hidden = static_cast<float>(key - first_query);
    for (std::size_t lane = 0; lane < kQueryTile; lane += kLanes) {
      const Vec limit = broadcast(hidden - static_cast<float>(lane));
      store(if_less(load(kLaneNumbers.data()), limit, broadcast(-kInfinity), load(row + lane)), row + lane);
    }
  }
}

// Replaces scores[keys, kQueryTile] by e^(scale (score - peak)), and gives each query's peak and 1 / sum.
inline void exponentiate_scores(float* scores, std::size_t keys, float scale, float* peaks, float* inverse_sums) {
  float* const end = scores + keys * kQueryTile;
  const WideLanes lanes;
  for (std::size_t lane = 0; lane < kQueryTile; lane += kWideLanes) {
    Wide peak = broadcast(-kInfinity);
    for (const float* row = scores; row != end; row += kQueryTile) peak = maximum(peak, lanes.get(row + lane));
    lanes.put(peak, peaks + lane);
    Wide sum = broadcast(0.0F);
    for (float* row = scores; row != end; row += kQueryTile) {
      const Wide term = exponential((lanes.get(row + lane) - lanes.get(peaks + lane)) * broadcast(scale));
      lanes.put(term, row + lane);
      sum = sum + term;
    }
    lanes.put(broadcast(1.0F) / sum, inverse_sums + lane);
  }
}

// Where the peaks of the query tile from `first_query` are kept. Its inverse sums follow them.
inline float* tile_statistics(const Attention& op, std::size_t sequence, std::size_t head, std::size_t first_query) {
  return op.statistics + 2 * ((sequence * op.shape.heads + head) * round_up(op.shape.seq, kQueryTile) + first_query);
}

// One head's keys or values, gathered for match_keys: spread over qkv's rows they would share few cache sets.
template <class Math>
const float* gather_to_match(const AttentionShape& shape, const float* first, float*& scratch) {
  const std::size_t slots = slots_for<Math>(shape.head_size);
  float* const rows = take(scratch, shape.seq * slots);
  slots_along<Math>(first, shape.qkv_width(), shape.seq, shape.head_size, rows, slots);
  return rows;
}

// The same for mix_keys. In f32 there is no difference.
template <class Math>
const float* gather_to_mix(const AttentionShape& shape, const float* first, float*& scratch) {
  float* const rows = take(scratch, slots_for<Math>(shape.seq) * shape.head_size);
  slots_across<Math>(first, shape.qkv_width(), shape.seq, shape.head_size, rows, shape.head_size);
  return rows;
}

template <class Math>
void attend_head(const Attention& op, std::size_t sequence, std::size_t head, float* scratch) {
  const AttentionShape& shape = op.shape;
  const std::size_t size = shape.head_size;
  const float* const qkv = op.qkv + sequence * shape.seq * shape.qkv_width();
  float* const out = op.out + sequence * shape.seq * shape.out_width() + head * size;
  const float* const keys = gather_to_match<Math>(shape, qkv + shape.key_offset(head / shape.group_size()), scratch);
  const float* const values = gather_to_mix<Math>(shape, qkv + shape.value_offset(head / shape.group_size()), scratch);
  float* const spare = take(scratch, std::max(size, kKeyTile) * kQueryTile);
  float* const lanes = take(scratch, size * kQueryTile);
  float* const scores = take(scratch, shape.seq * kQueryTile);

  for (std::size_t first = 0; first < shape.seq; first += kQueryTile) {
    const std::size_t end = std::min(shape.seq, first + kQueryTile);
    float* const peaks = tile_statistics(op, sequence, head, first);
    float* const inverse_sums = peaks + kQueryTile;
    queries_to_slots<Math>(qkv + first * shape.qkv_width() + head * size, shape.qkv_width(), end - first, size, spare,
                           lanes);
    match_keys<Math>(keys, {0, end}, size, lanes, scores);
    mask_future(scores, {0, end}, first);
    exponentiate_scores(scores, end, score_scale(shape), peaks, inverse_sums);
    for (std::size_t key = 0; key < end; key += kKeyTile) {
      mix_keys<Math>(values, {key, std::min(end, key + kKeyTile)}, size, scores + key * kQueryTile, spare, lanes);
    }
    for (std::size_t i = 0; i < size * kQueryTile; i += kLanes) {
      store(load(lanes + i) * load(inverse_sums + i % kQueryTile), lanes + i);
    }
    transpose(lanes, kQueryTile, size, end - first, out + first * shape.out_width(), shape.out_width());
  }
}

// The backward pass of one key-value head and the query heads that share it. The gradients of its keys and values are
// summed over query heads, then over queries, in order.
template <class Math>
class HeadBackward {
 public:
  HeadBackward(const Attention& op, std::size_t sequence, std::size_t kv_head, float* scratch)
      : op_(op),
        sequence_(sequence),
        size_(op.shape.head_size),
        width_(round_up(size_, kTileCols)),
        qkv_(op.qkv + sequence * op.shape.seq * op.shape.qkv_width()),
        keys_(gather_to_match<Math>(op.shape, qkv_ + op.shape.key_offset(kv_head), scratch)),
        values_(gather_to_match<Math>(op.shape, qkv_ + op.shape.value_offset(kv_head), scratch)),
        keys_to_mix_(Math::kTerms == 1 ? keys_
                                       : gather_to_mix<Math>(op.shape, qkv_ + op.shape.key_offset(kv_head), scratch)),
        d_keys_(take(scratch, op.shape.seq * width_)),
        d_values_(take(scratch, op.shape.seq * width_)),
        query_rows_(take(scratch, kQueryTile * width_)),
        d_out_rows_(take(scratch, kQueryTile * width_)),
        query_lanes_(take(scratch, size_ * kQueryTile)),
        d_out_lanes_(take(scratch, size_ * kQueryTile)),
        d_query_lanes_(take(scratch, size_ * kQueryTile)),
        weights_(take(scratch, kKeyTile * kQueryTile)),
        d_scores_(take(scratch, kKeyTile * kQueryTile)),
        expected_(take(scratch, kQueryTile)),
        spare_(take(scratch, std::max(size_, kKeyTile) * kQueryTile)) {
    std::fill(d_keys_, query_lanes_, 0.0F);
  }

  // `d_out` and `d_qkv` start at this sequence.
  void add_queries(std::size_t head, Range queries, const float* d_out, float* d_qkv) {
    const std::size_t in_width = op_.shape.qkv_width();
    const std::size_t out_width = op_.shape.out_width();
    const std::size_t in_offset = queries.begin * in_width + head * size_;
    const std::size_t out_offset = queries.begin * out_width + head * size_;
    slots_across<Math>(qkv_ + in_offset, in_width, queries.size(), size_, query_rows_, width_);
    slots_across<Math>(d_out + out_offset, out_width, queries.size(), size_, d_out_rows_, width_);
    queries_to_slots<Math>(qkv_ + in_offset, in_width, queries.size(), size_, spare_, query_lanes_);
    queries_to_slots<Math>(d_out + out_offset, out_width, queries.size(), size_, spare_, d_out_lanes_);
    find_expected(op_.out + sequence_ * op_.shape.seq * out_width + out_offset, queries.size());

    for (std::size_t key = 0; key < queries.end; key += kKeyTile) {
      const Range keys{key, std::min(queries.end, key + kKeyTile)};
      match_keys<Math>(keys_, keys, size_, query_lanes_, weights_);
      match_keys<Math>(values_, keys, size_, d_out_lanes_, d_scores_);
      mask_future(weights_, keys, queries.begin);
      differentiate_softmax(keys.size(), tile_statistics(op_, sequence_, head, queries.begin));
      mix_keys<Math>(keys_to_mix_, keys, size_, d_scores_, spare_, d_query_lanes_);
      add_over_queries(d_scores_, query_rows_, queries.size(), keys, d_keys_);
      add_over_queries(weights_, d_out_rows_, queries.size(), keys, d_values_);
    }
    transpose(d_query_lanes_, kQueryTile, size_, queries.size(), d_qkv + in_offset, in_width);
  }

  void write_keys_and_values(std::size_t kv_head, float* d_qkv) const {
    const AttentionShape& shape = op_.shape;
    copy_rows(d_keys_, width_, shape.seq, size_, d_qkv + shape.key_offset(kv_head), shape.qkv_width());
    copy_rows(d_values_, width_, shape.seq, size_, d_qkv + shape.value_offset(kv_head), shape.qkv_width());
  }

 private:
  // The mean of a query's weight gradients under its weights, which equals out . d_out.
  void find_expected(const float* out, std::size_t queries) {
    float* const out_lanes = d_query_lanes_;
    queries_to_slots<Math>(out, op_.shape.out_width(), queries, size_, spare_, out_lanes);
    const WideLanes lanes;
    for (std::size_t lane = 0; lane < kQueryTile; lane += kWideLanes) {
      Wide sum = broadcast(0.0F);
      for (std::size_t i = lane; i < slots_for<Math>(size_) * kQueryTile; i += kQueryTile) {
        const Wide a = lanes.get(out_lanes + i), b = lanes.get(d_out_lanes_ + i);
        sum = {add_slots<Math>(a.low, b.low, sum.low), add_slots<Math>(a.high, b.high, sum.high)};
      }
      lanes.put(sum, expected_ + lane);
    }
  }

  // Turns scores into weights, and the weights' gradients into the scores'.
  void differentiate_softmax(std::size_t keys, const float* peaks) {
    const Vec scale = broadcast(score_scale(op_.shape));
    float* const weights = weights_;
    float* const d_scores = d_scores_;
    const float* const expected = expected_;
    const WideLanes lanes;
    for (std::size_t lane = 0; lane < kQueryTile; lane += kWideLanes) {
      for (std::size_t i = lane; i < keys * kQueryTile; i += kQueryTile) {
        const Wide term = exponential((lanes.get(weights + i) - lanes.get(peaks + lane)) * scale);
        const Wide weight = term * lanes.get(peaks + kQueryTile + lane);
        lanes.put(weight, weights + i);
        lanes.put(weight * ((lanes.get(d_scores + i) - lanes.get(expected + lane)) * scale), d_scores + i);
      }
    }
  }

  // sums[keys, width] += factors[keys, queries] * rows[queries, width]. The factors are left as slots.
  void add_over_queries(float* factors, const float* rows, std::size_t queries, Range keys, float* sums) const {
    if constexpr (Math::kTerms != 1) slots_along<Math>(factors, kQueryTile, keys.size(), queries, factors, kQueryTile);
    float* const out = sums + keys.begin * width_;
    multiply_tiles<Math>({slots_for<Math>(queries), {factors, kQueryTile, 1}, rows, width_, out, width_, out, width_},
                         keys.size(), width_);
  }

  const Attention& op_;
  std::size_t sequence_, size_, width_;
  const float *qkv_, *keys_, *values_, *keys_to_mix_;
  float *d_keys_, *d_values_;                           // [seq, width]
  float *query_rows_, *d_out_rows_;                     // [kQueryTile, width]
  float *query_lanes_, *d_out_lanes_, *d_query_lanes_;  // [size, kQueryTile]
  float *weights_, *d_scores_;                          // [kKeyTile, kQueryTile]
  float* expected_;                                     // [kQueryTile]
  float* spare_;
};

template <class Math>
void attend_head_backward(const Attention& op, const float* d_out, float* d_qkv, std::size_t sequence,
                          std::size_t kv_head, float* scratch) {
  const AttentionShape& shape = op.shape;
  d_out += sequence * shape.seq * shape.out_width();
  d_qkv += sequence * shape.seq * shape.qkv_width();
  HeadBackward<Math> backward(op, sequence, kv_head, scratch);
  for (std::size_t head = kv_head * shape.group_size(); head < (kv_head + 1) * shape.group_size(); ++head) {
    for (std::size_t first = 0; first < shape.seq; first += kQueryTile) {
      backward.add_queries(head, {first, std::min(shape.seq, first + kQueryTile)}, d_out, d_qkv);
    }
  }
  backward.write_keys_and_values(kv_head, d_qkv);
}

inline void attend_from_last(const AttentionShape& shape, const float* qkv, float* out, std::size_t head,
                             float* scratch) {
  const std::size_t size = shape.head_size;
  const std::size_t stride = shape.qkv_width();
  const float* const query = qkv + (shape.seq - 1) * stride + head * size;
  const float* const keys = qkv + shape.key_offset(head / shape.group_size());
  const float* const values = qkv + shape.value_offset(head / shape.group_size());
  float* const weights = scratch;
  const float scale = score_scale(shape);
  for (std::size_t key = 0; key < shape.seq; ++key) weights[key] = dot(query, keys + key * stride, size) * scale;
  softmax_row(weights, shape.seq, 1.0F);
  out += head * size;
  std::fill_n(out, size, 0.0F);
  for (std::size_t key = 0; key < shape.seq; ++key) {
    for_each_vector({0, size}, [=](std::size_t i, auto lanes) {
      lanes.put(mul_add(broadcast(weights[key]), lanes.get(values + key * stride + i), lanes.get(out + i)), out + i);
    });
  }
}

}  // namespace ckpt::kernels::CKPT_TARGET
