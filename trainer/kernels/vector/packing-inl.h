// Bringing the factors of a product into the order, and into the cache, in which its tiles read them.

namespace ckpt::kernels::CKPT_TARGET {

// The depth of a block of a that is packed, and of one that is read where it lies. Processors with 32 vector registers
// have the larger caches.
constexpr std::size_t kPackedDepth = kRegisters == 32 ? kMostPackedDepth : kMostPackedDepth / 2;
constexpr std::size_t kLongestDepth = 768;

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

template <class Math>
bool is_read_in_place(const Factor& a) {
  return Math::kTerms == 1 && a.outer_stride != 1 && (kAnyStrideFits || a.outer_stride <= 512);
}

// For an a whose rows run along the depth.
template <class Math>
Block block_of(const Factor& a, Range rows, Range depth, float* packed) {
  const float* from = a.data + rows.begin * a.outer_stride + depth.begin;
  if (is_read_in_place<Math>(a)) return {{from, a.outer_stride, 1}, kTileRows * a.outer_stride};
  constexpr std::size_t kStride = kPackedDepth + kGroup;
  constexpr std::size_t kAhead = 4;
  for (std::size_t row = 0; row < rows.size(); ++row, from += a.outer_stride) {
    if (row + kAhead < rows.size()) prefetch_run(from + kAhead * a.outer_stride, depth.size());
    slots_along<Math>(from, 0, 1, depth.size(), packed + row * kStride, 0);
  }
  return {{packed, kStride, 1}, kTileRows * kStride};
}

constexpr std::size_t kTransposedTileStride = kTileRows * kPackedDepth + kGroup;

// Deals from[kDepth, rows] out to the tiles, and adds its columns to `row_sums` if there are any.
template <class Math, std::size_t kDepth>
void deal_to_tiles(const float* from, std::size_t stride, std::size_t rows, float* to, float* row_sums) {
  const auto deal = [=](const float* source, float* target, auto lanes) {
#pragma GCC unroll 4
    for (std::size_t k = 0; k < kDepth; k += Math::kTerms, target += kTileRows) {
      store(slots_down<Math>(source + k * stride, stride, kDepth - k, lanes), target);
    }
  };
  // Whole vectors are stored, and what is too much is overwritten: by the next step, or the vector below.
  for (std::size_t row = 0; row < rows; row += kTileRows, to += kTransposedTileStride) {
    for (std::size_t i = round_up(kTileRows, kLanes); i != 0;) {
      i -= kLanes;
      if (row + i + kLanes <= rows) {
        deal(from + row + i, to + i, AllLanes{});
      } else if (row + i < rows) {
        deal(from + row + i, to + i, FirstLanes{rows - row - i});
      }
    }
  }
  if (row_sums == nullptr) return;
  for_each_vector({0, rows}, [=](std::size_t i, auto lanes) {
    Vec sum = load(row_sums + i);
#pragma GCC unroll 8
    for (std::size_t k = 0; k < kDepth; ++k) sum = sum + lanes.get(from + k * stride + i);
    store(sum, row_sums + i);
  });
}

// For a transposed a, whose outer stride is 1. Adds each row's elements to its entry of `row_sums`, if there is one.
template <class Math>
Block transposed_block_of(const Factor& a, Range rows, Range depth, float* packed, float* row_sums) {
  constexpr std::size_t kAtOnce = 4 * Math::kTerms;
  constexpr std::size_t kAhead = 8;
  const std::size_t stride = a.depth_stride;
  const float* const from = a.data + rows.begin + depth.begin * stride;
  const auto to = [=](std::size_t k) { return packed + k / Math::kTerms * kTileRows; };
  std::size_t k = 0;
  for (; k + kAtOnce <= depth.size(); k += kAtOnce) {
    for (std::size_t next = k + kAhead; next < std::min(depth.size(), k + kAhead + kAtOnce); ++next) {
      prefetch_run(from + next * stride, rows.size());
    }
    deal_to_tiles<Math, kAtOnce>(from + k * stride, stride, rows.size(), to(k), row_sums);
  }
  for (; k + Math::kTerms <= depth.size(); k += Math::kTerms) {
    deal_to_tiles<Math, Math::kTerms>(from + k * stride, stride, rows.size(), to(k), row_sums);
  }
  if (k < depth.size()) deal_to_tiles<Math, 1>(from + k * stride, stride, rows.size(), to(k), row_sums);
  return {{packed, 1, kTileRows}, kTransposedTileStride};
}

// strip[slots, kTileCols] = from[cols, depth]^T, a stretch of the depth at a time, whose lines are then written whole.
// Sixteen rows at once would evict each other from the L1 cache, so they are first copied together.
template <class Math, class Element>
void transpose_into_strip(const Element* from, std::size_t stride, std::size_t cols, std::size_t depth, float* strip) {
  constexpr std::size_t kStretch = 16;
  for (std::size_t k = 0; k < depth; k += kStretch * Math::kTerms, strip += kStretch * kTileCols) {
    const std::size_t some = std::min(kStretch * Math::kTerms, depth - k);
    if constexpr (std::is_same_v<Element, float> && Math::kTerms == 1 && kLanes <= 8) {
      transpose(from + k, stride, cols, some, strip, kTileCols);
    } else {
      alignas(64) std::array<float, kTileCols * kStretch> slots;
      slots_along<Math>(from + k, stride, cols, some, slots.data(), kStretch);
      transpose(slots.data(), kStretch, cols, slots_for<Math>(some), strip, kTileCols);
    }
  }
}

// A panel of b as the tiles read it. The tiles at column j begin at first[j * col_stride].
struct Panel {
  const float* first;
  std::size_t col_stride, depth_stride;
};

// A packed panel is a strip[slots, kTileCols] for each column of tiles, with zeros beyond the last column.
template <class Math>
void pack_panel(const RightFactor& b, Range cols, Range depth, float* panel) {
  const std::size_t whole = cols.size() / kTileCols * kTileCols;
  const std::size_t length = slots_for<Math>(depth.size());
  if (whole != cols.size()) std::fill_n(panel + whole * length, length * kTileCols, 0.0F);
  if (b.depth_stride == 1) {
    return with_elements(b.values, [&](const auto* elements) {
      for (std::size_t col = 0; col < cols.size(); col += kTileCols) {
        transpose_into_strip<Math>(elements + (cols.begin + col) * b.outer_stride + depth.begin, b.outer_stride,
                                   std::min(kTileCols, cols.size() - col), depth.size(), panel + col * length);
      }
    });
  }
  const std::size_t stride = b.depth_stride;
  const float* const from = static_cast<const float*>(b.values.data) + cols.begin + depth.begin * stride;
  for (std::size_t col = 0; col < whole; col += kTileCols) {
    float* to = panel + col * length;
    for (std::size_t k = 0; k < depth.size(); k += Math::kTerms, to += kTileCols) {
      const float* const first = from + k * stride + col;
      store(slots_down<Math>(first, stride, depth.size() - k, AllLanes{}), to);
      store(slots_down<Math>(first + kLanes, stride, depth.size() - k, AllLanes{}), to + kLanes);
    }
  }
  slots_across<Math>(from + whole, stride, depth.size(), cols.size() - whole, panel + whole * length, kTileCols);
}

// Packing a narrow b does not pay for the few rows of a small layer's weight gradient.
template <class Math>
Panel panel_of(const RightFactor& b, std::size_t rows, Range cols, Range depth, float* packed) {
  const bool is_small = rows <= 288 && b.depth_stride <= 512;
  if (Math::kTerms == 1 && kAnyStrideFits && is_small && b.depth_stride != 1 && cols.size() % kTileCols == 0) {
    return {static_cast<const float*>(b.values.data) + cols.begin + depth.begin * b.depth_stride, 1, b.depth_stride};
  }
  pack_panel<Math>(b, cols, depth, packed);
  return {packed, slots_for<Math>(depth.size()), kTileCols};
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
