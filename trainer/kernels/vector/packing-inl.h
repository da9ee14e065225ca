// Bringing the factors of a product into the order, and into the cache, in which its tiles read them.

namespace ckpt::kernels::CKPT_TARGET {

[[gnu::always_inline]] inline void prefetch_run(const float* first, std::size_t floats) {
  for (std::size_t i = 0; i < floats; i += kGroup) __builtin_prefetch(first + i);
}

// A block of a as the tiles read it: `first` is the top tile's factor.
struct Block {
  Factor first;
  std::size_t tile_stride;
};

// A model's long strides are multiples of large powers of two, so a tile's rows may all fall into one set of the L1
// cache. That has eight ways: enough for six rows and the panel, but not for twelve.
constexpr bool kAnyStrideFits = kTileRows <= 6;

// For an a whose rows run along the depth.
inline Block block_of(const Factor& a, Range rows, Range depth, float* packed) {
  const float* from = a.data + rows.begin * a.outer_stride + depth.begin;
  if (kAnyStrideFits || a.outer_stride <= 2 * kPackedDepth)
    return {{from, a.outer_stride, 1}, kTileRows * a.outer_stride};
  constexpr std::size_t kStride = kPackedDepth + kGroup;
  constexpr std::size_t kAhead = 4;
  for (std::size_t row = 0; row < rows.size(); ++row, from += a.outer_stride) {
    if (row + kAhead < rows.size()) prefetch_run(from + kAhead * a.outer_stride, depth.size());
    copy_rows(from, 0, 1, depth.size(), packed + row * kStride, 0);
  }
  return {{packed, kStride, 1}, kTileRows * kStride};
}

constexpr std::size_t kTransposedTileStride = kTileRows * kPackedDepth + kGroup;

// Deals from[kSteps, rows] out to the tiles, and adds its columns to `row_sums` if there are any.
template <std::size_t kSteps>
inline void deal_to_tiles(const float* from, std::size_t stride, std::size_t rows, float* to, float* row_sums) {
  // Whole vectors are copied, and the next step of the depth overwrites what is too much.
  constexpr std::size_t kCopied = round_up(kTileRows, kLanes);
  std::size_t row = 0;
  for (; row + kCopied <= rows; row += kTileRows, to += kTransposedTileStride) {
#pragma GCC unroll 4
    for (std::size_t k = 0; k < kSteps; ++k) {
      for (std::size_t i = 0; i < kCopied; i += kLanes)
        store(load(from + k * stride + row + i), to + k * kTileRows + i);
    }
  }
  for (; row < rows; row += kTileRows, to += kTransposedTileStride) {
    for (std::size_t i = 0; i < std::min(kTileRows, rows - row); ++i) {
#pragma GCC unroll 4
      for (std::size_t k = 0; k < kSteps; ++k) to[k * kTileRows + i] = from[k * stride + row + i];
    }
  }
  if (row_sums == nullptr) return;
  const std::size_t whole = rows / kLanes * kLanes;
  for (std::size_t i = 0; i < whole; i += kLanes) {
    Vec sum = load(row_sums + i);
#pragma GCC unroll 4
    for (std::size_t k = 0; k < kSteps; ++k) sum = sum + load(from + k * stride + i);
    store(sum, row_sums + i);
  }
  for (std::size_t i = whole; i < rows; ++i) {
    for (std::size_t k = 0; k < kSteps; ++k) row_sums[i] += from[k * stride + i];
  }
}

// For a transposed a, whose outer stride is 1. Adds each row's elements to its entry of `row_sums`, if there is one.
inline Block transposed_block_of(const Factor& a, Range rows, Range depth, float* packed, float* row_sums) {
  constexpr std::size_t kSteps = 4;
  constexpr std::size_t kAhead = 8;
  const std::size_t stride = a.depth_stride;
  const float* const from = a.data + rows.begin + depth.begin * stride;
  std::size_t k = 0;
  for (; k + kSteps <= depth.size(); k += kSteps) {
    for (std::size_t next = k + kAhead; next < std::min(depth.size(), k + kAhead + kSteps); ++next) {
      prefetch_run(from + next * stride, rows.size());
    }
    deal_to_tiles<kSteps>(from + k * stride, stride, rows.size(), packed + k * kTileRows, row_sums);
  }
  for (; k < depth.size(); ++k)
    deal_to_tiles<1>(from + k * stride, stride, rows.size(), packed + k * kTileRows, row_sums);
  return {{packed, 1, kTileRows}, kTransposedTileStride};
}

// strip[depth, kTileCols] = from[cols, depth]^T, a stretch of the depth at a time, whose lines are then written whole.
template <class Element>
inline void transpose_into_strip(const Element* from, std::size_t stride, std::size_t cols, std::size_t depth,
                                 float* strip) {
  constexpr std::size_t kStretch = 16;
  for (std::size_t k = 0; k < depth; k += kStretch) {
    const std::size_t some = std::min(kStretch, depth - k);
    if constexpr (std::is_same_v<Element, float>) {
      transpose(from + k, stride, cols, some, strip + k * kTileCols, kTileCols);
    } else {
      std::array<float, kTileCols * kStretch> wide;
      copy_rows(from + k, stride, cols, some, wide.data(), kStretch);
      transpose(wide.data(), kStretch, cols, some, strip + k * kTileCols, kTileCols);
    }
  }
}

// A panel of b as the tiles read it. The tiles at column j begin at first[j * col_stride].
struct Panel {
  const float* first;
  std::size_t col_stride, depth_stride;
};

// A packed panel is a strip[depth, kTileCols] for each column of tiles, with zeros beyond the last column.
inline void pack_panel(const RightFactor& b, Range cols, Range depth, float* panel) {
  const std::size_t whole = cols.size() / kTileCols * kTileCols;
  const std::size_t length = depth.size();
  if (whole != cols.size()) std::fill_n(panel + whole * length, length * kTileCols, 0.0F);
  if (b.depth_stride == 1) {
    return with_elements(b.values, [&](const auto* elements) {
      for (std::size_t col = 0; col < cols.size(); col += kTileCols) {
        transpose_into_strip(elements + (cols.begin + col) * b.outer_stride + depth.begin, b.outer_stride,
                             std::min(kTileCols, cols.size() - col), length, panel + col * length);
      }
    });
  }
  const std::size_t stride = b.depth_stride;
  const float* const from = static_cast<const float*>(b.values.data) + cols.begin + depth.begin * stride;
  for (std::size_t col = 0; col < whole; col += kTileCols) {
    for (std::size_t k = 0; k < length; ++k) {
      store(load(from + k * stride + col), panel + col * length + k * kTileCols);
      store(load(from + k * stride + col + kLanes), panel + col * length + k * kTileCols + kLanes);
    }
  }
  copy_rows(from + whole, stride, length, cols.size() - whole, panel + whole * length, kTileCols);
}

// Packing a narrow b does not pay for the few rows of a small layer's weight gradient.
inline Panel panel_of(const RightFactor& b, std::size_t rows, Range cols, Range depth, float* packed) {
  const bool is_small = rows <= 288 && b.depth_stride <= 512;
  if (kAnyStrideFits && is_small && b.depth_stride != 1 && cols.size() % kTileCols == 0) {
    return {static_cast<const float*>(b.values.data) + cols.begin + depth.begin * b.depth_stride, 1, b.depth_stride};
  }
  pack_panel(b, cols, depth, packed);
  return {packed, depth.size(), kTileCols};
}

// Fetches the source of the next panel a few lines at a time, so that weights arrive from memory during the arithmetic.
class PanelPrefetcher {
 public:
  PanelPrefetcher(const RightFactor& b, Range cols, Range depth, std::size_t steps) {
    if (cols.size() == 0 || depth.size() == 0) return;
    const bool along_depth = b.depth_stride == 1;
    const std::size_t width = b.values.dtype == DType::f32 ? sizeof(float) : sizeof(Bf16);
    source_ = static_cast<const std::byte*>(b.values.data) +
              (cols.begin * b.outer_stride + depth.begin * b.depth_stride) * width;
    run_stride_ = (along_depth ? b.outer_stride : b.depth_stride) * width;
    run_bytes_ = (along_depth ? depth.size() : cols.size()) * width;
    runs_ = along_depth ? cols.size() : depth.size();
    lines_a_step_ = divide_up(runs_ * divide_up(run_bytes_, kLineBytes), steps);
  }

  void step() {
    for (std::size_t line = 0; line < lines_a_step_ && run_ < runs_; ++line) {
      __builtin_prefetch(source_ + run_ * run_stride_ + offset_, 0, 2);
      offset_ += kLineBytes;
      if (offset_ >= run_bytes_) {
        offset_ = 0;
        ++run_;
      }
    }
  }

 private:
  static constexpr std::size_t kLineBytes = kGroup * sizeof(float);

  const std::byte* source_ = nullptr;
  std::size_t run_stride_ = 0, run_bytes_ = 0, runs_ = 0, lines_a_step_ = 0, run_ = 0, offset_ = 0;
};

}  // namespace ckpt::kernels::CKPT_TARGET
