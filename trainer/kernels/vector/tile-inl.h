// The register tile under every matrix product. A lane holds one output, so the tile's shape changes no sum.

namespace ckpt::kernels::CKPT_TARGET {

// 12 sums of AVX2's 16 registers, or 24 of the 32 that AVX-512 and NEON have. The rest hold a row of b and an element
// of a.
constexpr std::size_t kTileRows = kRegisters == 32 ? 12 : 6;
constexpr std::size_t kTileCols = 2 * kLanes;
static_assert(kBlockRows % kTileRows == 0 && kWidestTile % kTileCols == 0 && kQueryTile % kTileCols == 0);

// out[i, j] = start[i, j] + a(i, 0) b[0, j] + a(i, 1) b[1, j] + ... A start stride of 0 repeats one row.
// The factors are slots, and so the depth counts those.
struct Tile {
  std::size_t depth;
  Factor a;
  const float* b;
  std::size_t b_stride;
  const float* start;
  std::size_t start_stride;
  float* out;
  std::size_t out_stride;
};

template <class Math, std::size_t kRows>
void multiply_tile(const Tile& tile) {
  Vec left[kRows];
  Vec right[kRows];
  const float* start = tile.start;
#pragma GCC unroll 12
  for (std::size_t i = 0; i < kRows; ++i, start += tile.start_stride) {
    left[i] = load(start);
    right[i] = load(start + kLanes);
  }
  const Factor a = tile.a;
  const float* b = tile.b;
  const std::size_t b_stride = tile.b_stride;
  // Both halves of a tall tile share their row offsets, or those would not fit the general registers.
  const float* upper = a.data;
  const float* lower = kRows > 6 ? upper + 6 * a.outer_stride : upper;
#pragma GCC unroll 4
  for (std::size_t k = tile.depth; k != 0; --k, upper += a.depth_stride, lower += a.depth_stride, b += b_stride) {
#pragma GCC unroll 2
    for (std::size_t pass = 0; pass < Math::kPasses; ++pass) {
      // Each pass loads the slots again. The compiler would rather keep them, and so run out of registers.
      if constexpr (Math::kPasses > 1) asm volatile("" : : : "memory");
      const Vec b_left = Math::factor(pass, load(b));
      const Vec b_right = Math::factor(pass, load(b + kLanes));
#pragma GCC unroll 12
      for (std::size_t i = 0; i < kRows; ++i) {
        const Vec element = Math::factor(pass, broadcast((i < 6 ? upper : lower)[i % 6 * a.outer_stride]));
        left[i] = Math::add_product(element, b_left, left[i]);
        right[i] = Math::add_product(element, b_right, right[i]);
      }
    }
  }
  float* out = tile.out;
  const std::size_t out_stride = tile.out_stride;
#pragma GCC unroll 12
  for (std::size_t i = 0; i < kRows; ++i, out += out_stride) {
    store(left[i], out);
    store(right[i], out + kLanes);
  }
}

template <class Math, std::size_t... kIndex>
constexpr std::array<void (*)(const Tile&), kTileRows + 1> tiles_by_rows(std::index_sequence<kIndex...>) {
  return {nullptr, multiply_tile<Math, kIndex + 1>...};
}
template <class Math>
constexpr auto kMultiplyTile = tiles_by_rows<Math>(std::make_index_sequence<kTileRows>());

// The same for any number of rows and a multiple of kTileCols columns, for operands that are already in the cache.
template <class Math>
void multiply_tiles(const Tile& whole, std::size_t rows, std::size_t cols) {
  Tile tile = whole;
  for (std::size_t row = 0; row < rows;) {
    // The last two tiles share their rows evenly: a flat tile has too few sums to hide their latency.
    const std::size_t rest = rows - row;
    const std::size_t height = rest <= kTileRows ? rest : std::min(kTileRows, (rest + 1) / 2);
    tile.a.data = whole.a.data + row * whole.a.outer_stride;
    for (std::size_t col = 0; col < cols; col += kTileCols) {
      tile.b = whole.b + col;
      tile.start = whole.start == kZeros.data() ? whole.start : whole.start + row * whole.start_stride + col;
      tile.out = whole.out + row * whole.out_stride + col;
      kMultiplyTile<Math>[height](tile);
    }
    row += height;
  }
}

template <class Math>
double multiply_add_burst(std::size_t rounds, float* sink) {
  constexpr std::size_t kSums = 2 * kTileRows;
  const Vec factor = broadcast(*sink);
  Vec sums[kSums];
#pragma GCC unroll 24
  for (std::size_t i = 0; i < kSums; ++i) sums[i] = broadcast(static_cast<float>(i));
  for (std::size_t round = 0; round < rounds; ++round) {
#pragma GCC unroll 24
    for (std::size_t i = 0; i < kSums; ++i) sums[i] = add_slots<Math>(factor, factor, sums[i]);
  }
  Vec total = factor;
#pragma GCC unroll 24
  for (std::size_t i = 0; i < kSums; ++i) total = total + sums[i];
  FirstLanes{1}.put(total, sink);
  return 2.0 * Math::kTerms * kSums * kLanes * static_cast<double>(rounds);
}

}  // namespace ckpt::kernels::CKPT_TARGET
