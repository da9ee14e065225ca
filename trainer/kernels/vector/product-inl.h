// One block of a matrix product: for each panel of b, pack it and sweep its tiles row by row.

namespace ckpt::kernels::CKPT_TARGET {

[[gnu::always_inline]] inline void prefetch_tile(const float* corner, std::size_t stride, std::size_t rows) {
  for (std::size_t row = 0; row < rows; ++row) prefetch_run(corner + row * stride, kTileCols);
}

// Finishes the sums of rows x cols outputs from `offset` on, while they are still in the L1 cache.
inline void finish_sums(const Product& p, std::size_t offset, std::size_t rows, std::size_t cols) {
  float* const out = p.out;
  float* const slope = p.slope;
  const float* const other = p.other;
  const auto each = [=, stride = p.out_stride](const auto& body) {
    for (std::size_t row = 0, i = offset; row < rows; ++row, i += stride) for_each_wide({i, i + cols}, body);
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
        const auto result = gelu(lanes.get(out + i));
        lanes.put(result.value, out + i);
        if (slope != nullptr) lanes.put(result.slope, slope + i);
      });
  }
}

// A tile at the right edge works in a full-width copy, so that it touches no output of another task.
template <class Math>
void multiply_narrow_tile(Tile tile, std::size_t rows, std::size_t cols) {
  std::array<float, kTileRows * kTileCols> sums{};
  float* const out = std::exchange(tile.out, sums.data());
  const std::size_t out_stride = std::exchange(tile.out_stride, kTileCols);
  copy_rows(tile.start, tile.start_stride, rows, cols, sums.data(), kTileCols);
  tile.start = sums.data();
  tile.start_stride = kTileCols;
  kMultiplyTile<Math>[rows](tile);
  copy_rows(sums.data(), kTileCols, rows, cols, out, out_stride);
}

template <class Math>
void multiply_panel(const Product& p, const Block& block, const Panel& panel, Range rows, Range cols, Range depth,
                    PanelPrefetcher next_panel) {
  const std::size_t stride = p.out_stride;
  const bool resumes = depth.begin != 0 || p.continues;
  const bool finishes = depth.end == p.depth && p.finish != Finish::Keep;
  const float* const second = !finishes ? nullptr : p.other != nullptr ? p.other : p.slope;
  Tile tile{slots_for<Math>(depth.size()), block.first, panel.first, panel.depth_stride, kZeros.data(),
            resumes ? stride : 0,          nullptr,     stride};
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

      tile.b = panel.first + (col - cols.begin) * panel.col_stride;
      tile.out = p.out + offset;
      if (resumes) {
        tile.start = tile.out;
      } else if (p.bias != nullptr) {
        tile.start = p.bias + col;
      }
      if (col + kTileCols <= cols.end) {
        kMultiplyTile<Math>[height](tile);
      } else {
        multiply_narrow_tile<Math>(tile, height, cols.end - col);
      }
    }
    if (finishes) finish_sums(p, row * stride + cols.begin, height, cols.size());
  }
}

template <class Math>
void product(const Product& p, Range rows, Range cols, float* scratch) {
  const bool sums_rows = p.row_sums != nullptr && cols.begin == 0;
  std::array<float, kBlockRows> row_sums{};
  // A deep and narrow panel spares passes over the outputs. Blocks of equal depth leave no short one at the end.
  const std::size_t longest = is_read_in_place<Math>(p.a) ? kLongestDepth : kPackedDepth;
  const std::size_t slots = slots_for<Math>(p.depth);
  const std::size_t block_slots = round_up(divide_up(slots, divide_up(slots, longest)), kGroup);
  const std::size_t block_depth = block_slots * Math::kTerms;
  const std::size_t panel_cols = std::min(kWidestPanel, kPanelFloats / block_slots / kTileCols * kTileCols);
  const auto depth_from = [&](std::size_t k) { return Range{k, std::min(p.depth, k + block_depth)}; };
  const auto cols_from = [&](std::size_t col) { return Range{col, std::min(cols.end, col + panel_cols)}; };
  for (Range depth = depth_from(0); depth.size() != 0; depth = depth_from(depth.end)) {
    const Block block = p.a.outer_stride == 1 ? transposed_block_of<Math>(p.a, rows, depth, scratch,
                                                                          sums_rows ? row_sums.data() : nullptr)
                                              : block_of<Math>(p.a, rows, depth, scratch);
    for (Range part = cols_from(cols.begin); part.size() != 0; part = cols_from(part.end)) {
      const Panel panel = panel_of<Math>(p.b, rows.size(), part, depth, scratch + kPackedBlockFloats);
      const bool wraps = part.end == cols.end;
      const std::size_t tiles = divide_up(rows.size(), kTileRows) * divide_up(part.size(), kTileCols);
      const PanelPrefetcher next(p.b, cols_from(wraps ? cols.begin : part.end), wraps ? depth_from(depth.end) : depth,
                                 tiles);
      multiply_panel<Math>(p, block, panel, rows, part, depth, next);
    }
  }
  if (sums_rows) std::copy_n(row_sums.data(), rows.size(), p.row_sums + rows.begin);
}

}  // namespace ckpt::kernels::CKPT_TARGET
