// One block of a matrix product: pack a block of a, then for each panel of b pack it and sweep its tiles row by row.

namespace ckpt::kernels::CKPT_TARGET {

[[gnu::always_inline]] inline void prefetch_run(const float* first, std::size_t floats) {
  for (std::size_t i = 0; i < floats; i += kGroup) __builtin_prefetch(first + i);
}

// A block of a as the tiles read it: `first` is the top tile's factor.
struct PackedBlock {
  Factor first;
  std::size_t tile_stride;
};

// For an a whose rows run along the depth.
inline PackedBlock pack_block(const Factor& a, Range rows, Range depth, float* packed) {
  const float* from = a.data + rows.begin * a.outer_stride + depth.begin;
  if (a.outer_stride <= 2 * kBlockDepth) return {{from, a.outer_stride, 1}, kTileRows * a.outer_stride};
  // A model's long strides are multiples of large powers of two, and would use a fraction of the cache's sets.
  constexpr std::size_t kStride = kBlockDepth + kGroup;
  constexpr std::size_t kAhead = 4;
  for (std::size_t row = 0; row < rows.size(); ++row, from += a.outer_stride) {
    if (row + kAhead < rows.size()) prefetch_run(from + kAhead * a.outer_stride, depth.size());
    copy_rows(from, 0, 1, depth.size(), packed + row * kStride, 0);
  }
  return {{packed, kStride, 1}, kTileRows * kStride};
}

// For a transposed a, whose outer stride is 1. Adds each row's elements to its entry of `row_sums`, if there is one.
inline PackedBlock pack_transposed_block(const Factor& a, Range rows, Range depth, float* packed, float* row_sums) {
  constexpr std::size_t kTileStride = kTileRows * kBlockDepth + kGroup;
  constexpr std::size_t kAhead = 8;
  const float* from = a.data + rows.begin + depth.begin * a.depth_stride;
  const std::size_t whole_tiles = rows.size() / kTileRows;
  const std::size_t rest = rows.size() % kTileRows;
  for (std::size_t k = 0; k < depth.size(); ++k, from += a.depth_stride) {
    if (k + kAhead < depth.size()) prefetch_run(from + kAhead * a.depth_stride, rows.size());
    float* to = packed + k * kTileRows;
    for (std::size_t tile = 0; tile < whole_tiles; ++tile, to += kTileStride) {
      std::memcpy(to, from + tile * kTileRows, kTileRows * sizeof(float));
    }
    for (std::size_t i = 0; i < rest; ++i) to[i] = from[whole_tiles * kTileRows + i];
    if (row_sums == nullptr) continue;
    for (std::size_t i = 0; i + kLanes <= rows.size(); i += kLanes)
      store(load(row_sums + i) + load(from + i), row_sums + i);
    for (std::size_t i = rows.size() / kLanes * kLanes; i < rows.size(); ++i) row_sums[i] += from[i];
  }
  return {{packed, 1, kTileRows}, kTileStride};
}

// A panel is a strip[depth, kTileCols] for each column of tiles, with zeros beyond the last column.
inline void pack_strip(const Factor& b, Range cols, Range depth, float* strip) {
  const float* from = b.data + cols.begin * b.outer_stride + depth.begin * b.depth_stride;
  if (cols.size() < kTileCols) std::fill_n(strip, depth.size() * kTileCols, 0.0F);
  if (b.depth_stride == 1) {
    transpose(from, b.outer_stride, cols.size(), depth.size(), strip, kTileCols);
  } else if (cols.size() == kTileCols) {
    for (std::size_t k = 0; k < depth.size(); ++k, from += b.depth_stride, strip += kTileCols) {
      store(load(from), strip);
      store(load(from + kLanes), strip + kLanes);
    }
  } else {
    copy_rows(from, b.depth_stride, depth.size(), cols.size(), strip, kTileCols);
  }
}

// Fetches the source of the next panel a few lines at a time, so that weights arrive from memory during the arithmetic.
class PanelPrefetcher {
 public:
  PanelPrefetcher(const Factor& b, Range cols, Range depth, std::size_t steps) {
    if (cols.size() == 0 || depth.size() == 0) return;
    const bool along_depth = b.depth_stride == 1;
    source_ = b.data + cols.begin * b.outer_stride + depth.begin * b.depth_stride;
    run_stride_ = along_depth ? b.outer_stride : b.depth_stride;
    run_floats_ = along_depth ? depth.size() : cols.size();
    runs_ = along_depth ? cols.size() : depth.size();
    lines_a_step_ = divide_up(runs_ * divide_up(run_floats_, kGroup), steps);
  }

  void step() {
    for (std::size_t line = 0; line < lines_a_step_ && run_ < runs_; ++line) {
      __builtin_prefetch(source_ + run_ * run_stride_ + offset_, 0, 2);
      offset_ += kGroup;
      if (offset_ >= run_floats_) {
        offset_ = 0;
        ++run_;
      }
    }
  }

 private:
  const float* source_ = nullptr;
  std::size_t run_stride_ = 0, run_floats_ = 0, runs_ = 0, lines_a_step_ = 0, run_ = 0, offset_ = 0;
};

[[gnu::always_inline]] inline void prefetch_tile(const float* corner, std::size_t stride, std::size_t rows) {
  for (std::size_t row = 0; row < rows; ++row) prefetch_run(corner + row * stride, kTileCols);
}

// Finishes the sums of rows x cols outputs from `offset` on, while they are still in the L1 cache.
inline void finish_sums(const Product& p, std::size_t offset, std::size_t rows, std::size_t cols) {
  float* const out = p.out;
  float* const slope = p.slope;
  const float* const other = p.other;
  const auto each = [=, stride = p.out_stride](const auto& body) {
    for (std::size_t row = 0, i = offset; row < rows; ++row, i += stride) for_each_vector({i, i + cols}, body);
  };
  switch (p.finish) {
    case Finish::Keep:
      return;
    case Finish::Add:
      return each([=](std::size_t i, auto lanes) { lanes.put(lanes.get(out + i) + lanes.get(other + i), out + i); });
    case Finish::Multiply:
      return each([=](std::size_t i, auto lanes) { lanes.put(lanes.get(out + i) * lanes.get(other + i), out + i); });
    case Finish::Gelu:
      return each([=](std::size_t i, auto lanes) {
        const Gelu result = gelu(lanes.get(out + i));
        lanes.put(result.value, out + i);
        if (slope != nullptr) lanes.put(result.slope, slope + i);
      });
  }
}

// A tile at the right edge works in a full-width copy, so that it touches no output of another task.
inline void multiply_narrow_tile(Tile tile, std::size_t rows, std::size_t cols) {
  std::array<float, kTileRows * kTileCols> sums{};
  float* const out = std::exchange(tile.out, sums.data());
  const std::size_t out_stride = std::exchange(tile.out_stride, kTileCols);
  copy_rows(tile.start, tile.start_stride, rows, cols, sums.data(), kTileCols);
  tile.start = sums.data();
  tile.start_stride = kTileCols;
  kMultiplyTile[rows](tile);
  copy_rows(sums.data(), kTileCols, rows, cols, out, out_stride);
}

inline void multiply_panel(const Product& p, const PackedBlock& block, const float* panel, Range rows, Range cols,
                           Range depth, PanelPrefetcher next_panel) {
  const std::size_t stride = p.out_stride;
  const bool resumes = depth.begin != 0 || p.continues;
  const bool finishes = depth.end == p.depth && p.finish != Finish::Keep;
  const float* const second = !finishes ? nullptr : p.other != nullptr ? p.other : p.slope;
  Tile tile{depth.size(), block.first, panel, kTileCols, kZeros.data(), resumes ? stride : 0, nullptr, stride};
  for (std::size_t row = rows.begin; row < rows.end; row += kTileRows) {
    const std::size_t height = std::min(kTileRows, rows.end - row);
    const std::size_t below = std::min(kTileRows, rows.end - row - height);
    tile.a.data = block.first.data + (row - rows.begin) / kTileRows * block.tile_stride;
    for (std::size_t col = cols.begin; col < cols.end; col += kTileCols) {
      const std::size_t offset = row * stride + col;
      if (col + kTileCols < cols.end) {
        prefetch_tile(p.out + offset + kTileCols, stride, height);
      } else if (below != 0) {
        prefetch_tile(p.out + (row + height) * stride + cols.begin, stride, below);
      }
      if (second != nullptr) prefetch_tile(second + offset, stride, height);
      next_panel.step();

      tile.b = panel + (col - cols.begin) * depth.size();
      tile.out = p.out + offset;
      if (resumes) {
        tile.start = tile.out;
      } else if (p.bias != nullptr) {
        tile.start = p.bias + col;
      }
      if (col + kTileCols <= cols.end) {
        kMultiplyTile[height](tile);
      } else {
        multiply_narrow_tile(tile, height, cols.end - col);
      }
    }
    if (finishes) finish_sums(p, row * stride + cols.begin, height, cols.size());
  }
}

inline void product(const Product& p, Range rows, Range cols, float* scratch) {
  float* const panel = scratch + kPackedBlockFloats;
  const bool sums_rows = p.row_sums != nullptr && cols.begin == 0;
  std::array<float, kBlockRows> row_sums{};
  const auto depth_from = [&](std::size_t k) { return Range{k, std::min(p.depth, k + kBlockDepth)}; };
  const auto cols_from = [&](std::size_t col) { return Range{col, std::min(cols.end, col + kPanelCols)}; };
  for (Range depth = depth_from(0); depth.size() != 0; depth = depth_from(depth.end)) {
    const PackedBlock block =
        p.a.outer_stride == 1 ? pack_transposed_block(p.a, rows, depth, scratch, sums_rows ? row_sums.data() : nullptr)
                              : pack_block(p.a, rows, depth, scratch);
    for (Range part = cols_from(cols.begin); part.size() != 0; part = cols_from(part.end)) {
      for (std::size_t col = part.begin; col < part.end; col += kTileCols) {
        pack_strip(p.b, {col, std::min(part.end, col + kTileCols)}, depth, panel + (col - part.begin) * depth.size());
      }
      const bool wraps = part.end == cols.end;
      const std::size_t tiles = divide_up(rows.size(), kTileRows) * divide_up(part.size(), kTileCols);
      const PanelPrefetcher next(p.b, cols_from(wraps ? cols.begin : part.end), wraps ? depth_from(depth.end) : depth,
                                 tiles);
      multiply_panel(p, block, panel, rows, part, depth, next);
    }
  }
  if (sums_rows) std::copy_n(row_sums.data(), rows.size(), p.row_sums + rows.begin);
}

inline void row_product(const Product& p, Range cols) {
  for (std::size_t col = cols.begin; col < cols.end; ++col) {
    const float sum = dot(p.a.data, p.b.data + col * p.b.outer_stride, p.depth);
    p.out[col] = p.bias != nullptr ? p.bias[col] + sum : sum;
  }
  finish_sums(p, cols.begin, 1, cols.size());
}

}  // namespace ckpt::kernels::CKPT_TARGET
