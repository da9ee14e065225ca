// Loops over a row whose results do not depend on the vector width: a tail runs the same vector code as the rest, and a
// reduction always has kGroup lanes.

namespace ckpt::kernels::CKPT_TARGET {

static_assert(kGroup % kLanes == 0);
constexpr std::array<float, kWidestTile> kZeros{};
constexpr std::array<float, kGroup> kLaneNumbers{0, 1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11, 12, 13, 14, 15};

// A loop's body reaches memory through one of these two.
struct AllLanes {
  template <class Element>
  [[nodiscard]] Vec get(const Element* from) const {
    return load(from);
  }
  void put(Vec value, float* to) const { store(value, to); }
};

struct FirstLanes {
  std::size_t count;

  template <class Element>
  [[nodiscard]] Vec get(const Element* from) const {
    std::array<Element, kLanes> lanes{};
    std::memcpy(lanes.data(), from, count * sizeof(Element));
    return load(lanes.data());
  }
  void put(Vec value, float* to) const {
    std::array<float, kLanes> lanes;
    store(value, lanes.data());
    std::memcpy(to, lanes.data(), count * sizeof(float));
  }
};

// Calls body(index, lanes) for each vector of the range.
template <class Body>
[[gnu::flatten]] inline void for_each_vector(Range range, const Body& body) {
  std::size_t i = range.begin;
  for (; i + kLanes <= range.end; i += kLanes) body(i, AllLanes{});
  if (i < range.end) body(i, FirstLanes{range.end - i});
}

// Element i goes into lane i % kGroup, by running = step(running, index, lanes).
template <class Step>
[[gnu::flatten]] inline std::array<float, kGroup> reduce_in_lanes(std::size_t count, float start, const Step& step) {
  constexpr std::size_t kParts = kGroup / kLanes;
  Vec running[kParts];
#pragma GCC unroll 16
  for (std::size_t part = 0; part < kParts; ++part) running[part] = broadcast(start);
  std::size_t i = 0;
  for (; i + kGroup <= count; i += kGroup) {
#pragma GCC unroll 16
    for (std::size_t part = 0; part < kParts; ++part) {
      running[part] = step(running[part], i + part * kLanes, AllLanes{});
    }
  }
  std::array<float, kGroup> lanes;
#pragma GCC unroll 16
  for (std::size_t part = 0; part < kParts; ++part) store(running[part], &lanes[part * kLanes]);
  for (float* part = lanes.data(); i < count; i += kLanes, part += kLanes) {
    const FirstLanes first{std::min(kLanes, count - i)};
    first.put(step(load(part), i, first), part);
  }
  return lanes;
}

inline float fold_lanes(const std::array<float, kGroup>& lanes) {
  std::array<float, 4> fold;
#pragma GCC unroll 4
  for (std::size_t i = 0; i < 4; ++i) fold[i] = (lanes[i] + lanes[i + 8]) + (lanes[i + 4] + lanes[i + 12]);
  return (fold[0] + fold[2]) + (fold[1] + fold[3]);
}

template <class Step>
inline float sum_in_lanes(std::size_t count, const Step& step) {
  return fold_lanes(reduce_in_lanes(count, 0.0F, step));
}

template <class Element>
inline float dot(const float* a, const Element* b, std::size_t count) {
  return sum_in_lanes(
      count, [=](Vec sum, std::size_t i, auto lanes) { return mul_add(lanes.get(a + i), lanes.get(b + i), sum); });
}

inline float sum_of_squares(const float* values, std::size_t count) { return dot(values, values, count); }

template <class Element>
inline void copy_rows(const Element* from, std::size_t from_stride, std::size_t rows, std::size_t cols, float* to,
                      std::size_t to_stride) {
  for (std::size_t row = 0; row < rows; ++row, from += from_stride, to += to_stride) {
    for_each_vector({0, cols}, [=](std::size_t i, auto lanes) { lanes.put(lanes.get(from + i), to + i); });
  }
}

// Calls body(pointer) with the weights' own type of element.
template <class Body>
inline void with_elements(const Weights& weights, const Body& body) {
  if (weights.dtype == DType::bf16) return body(static_cast<const Bf16*>(weights.data));
  if (weights.dtype == DType::f16) return body(static_cast<const F16*>(weights.data));
  body(static_cast<const float*>(weights.data));
}

inline void widen(const Weights& from, Range range, float* out) {
  with_elements(from, [&](const auto* elements) { copy_rows(elements + range.begin, 0, 1, range.size(), out, 0); });
}

// to[cols, rows] = from[rows, cols]^T
inline void transpose(const float* from, std::size_t from_stride, std::size_t rows, std::size_t cols, float* to,
                      std::size_t to_stride) {
  constexpr std::size_t kTall = std::max<std::size_t>(kLanes, 4);
  const std::size_t whole_rows = rows / 4 * 4;
  const std::size_t whole_cols = cols / 4 * 4;
  for (std::size_t row = 0; row < whole_rows;) {
    const bool tall = row + kTall <= rows;
    for (std::size_t col = 0; col < whole_cols; col += 4) {
      const float* const corner = from + row * from_stride + col;
      if (tall) {
        transpose_block<kTall>(corner, from_stride, to + col * to_stride + row, to_stride);
      } else {
        transpose_block<4>(corner, from_stride, to + col * to_stride + row, to_stride);
      }
    }
    row += tall ? kTall : 4;
  }
  for (std::size_t row = whole_cols == cols ? whole_rows : 0; row < rows; ++row) {
    for (std::size_t col = row < whole_rows ? whole_cols : 0; col < cols; ++col) {
      to[col * to_stride + row] = from[row * from_stride + col];
    }
  }
}

// sums[j] = in[0, j] + in[1, j] + ...
inline void column_sums(const float* in, std::size_t rows, std::size_t stride, Range cols, float* sums) {
  constexpr std::size_t kRowsAtOnce = 8;
  std::fill(sums + cols.begin, sums + cols.end, 0.0F);
  for (std::size_t first = 0; first < rows; first += kRowsAtOnce) {
    const std::size_t last = std::min(rows, first + kRowsAtOnce);
    for_each_vector(cols, [=](std::size_t i, auto lanes) {
      Vec sum = lanes.get(sums + i);
      for (std::size_t row = first; row < last; ++row) sum = sum + lanes.get(in + row * stride + i);
      lanes.put(sum, sums + i);
    });
  }
}

}  // namespace ckpt::kernels::CKPT_TARGET
