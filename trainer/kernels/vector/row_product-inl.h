// The product of one row with a matrix, which is as fast as the matrix arrives from memory.

namespace ckpt::kernels::CKPT_TARGET {

// sums[r * sums_stride] = dot(a, b + r * stride), for a depth of whole groups. Rows that lie far apart are separate
// streams, which the CPU fetches side by side.
template <std::size_t kRows, class Element>
inline void dots(const float* a, const Element* b, std::size_t stride, std::size_t depth, float* sums,
                 std::size_t sums_stride) {
  constexpr std::size_t kParts = kGroup / kLanes;
  Vec running[kRows * kParts];
#pragma GCC unroll 16
  for (Vec& sum : running) sum = broadcast(0.0F);
  for (std::size_t k = 0; k < depth; k += kGroup) {
#pragma GCC unroll 16
    for (std::size_t i = 0; i < kRows * kParts; ++i) {
      const std::size_t at = k + i % kParts * kLanes;
      running[i] = mul_add(load(a + at), load(b + i / kParts * stride + at), running[i]);
    }
  }
#pragma GCC unroll 16
  for (std::size_t row = 0; row < kRows; ++row) {
    std::array<float, kGroup> lanes;
#pragma GCC unroll 16
    for (std::size_t part = 0; part < kParts; ++part) store(running[row * kParts + part], &lanes[part * kLanes]);
    sums[row * sums_stride] = fold_lanes(lanes);
  }
}

inline void row_product(const Product& p, Range cols) {
  constexpr std::size_t kStreams = 4;
  const std::size_t stride = p.b.outer_stride;
  const std::size_t length = p.depth % kGroup == 0 ? cols.size() / kStreams : 0;
  with_elements(p.b.values, [&](const auto* b) {
    for (std::size_t col = cols.begin; col < cols.begin + length; ++col) {
      dots<kStreams>(p.a.data, b + col * stride, length * stride, p.depth, p.out + col, length);
    }
    for (std::size_t col = cols.begin + kStreams * length; col < cols.end; ++col) {
      p.out[col] = dot(p.a.data, b + col * stride, p.depth);
    }
  });
  for (std::size_t col = cols.begin; p.bias != nullptr && col < cols.end; ++col) p.out[col] = p.bias[col] + p.out[col];
  finish_sums(p, cols.begin, 1, cols.size());
}

}  // namespace ckpt::kernels::CKPT_TARGET
