#include "trainer/model/torch_normal.h"

#include <cmath>
#include <utility>

#include "trainer/kernels/parallel.h"
#include "trainer/kernels/scalar_math.h"

namespace ckpt {
namespace {

// Box and Muller's transform pairs element i of a block with element i + 8.
constexpr std::size_t kBlock = 16;
constexpr std::size_t kPairs = kBlock / 2;

double radius(double uniform) { return std::sqrt(-2 * kernels::portable_log(1 - uniform)); }

void transform_block(float* block, float deviation) {
#pragma omp simd
  for (std::size_t i = 0; i < kPairs; ++i) {
    const double length = radius(block[i]) * deviation;
    const kernels::CosSin direction = kernels::portable_cos_sin(block[i + kPairs]);
    block[i] = static_cast<float>(length * direction.cos);
    block[i + kPairs] = static_cast<float>(length * direction.sin);
  }
}

}  // namespace

void TorchNormal::fill(std::span<float> values, float deviation) {
  if (values.size() < kBlock) {
    for (float& value : values) value = static_cast<float>(draw_one() * deviation);
    return;
  }
  // A ragged tail uses up its own draws, and is then drawn again as the end of a whole block.
  fill_blocks(values, deviation);
  if (values.size() % kBlock != 0) fill_blocks(values.last(kBlock), deviation);
}

void TorchNormal::fill_blocks(std::span<float> values, float deviation) {
  for (float& value : values) value = static_cast<float>(generator_() & 0xffffff) * 0x1p-24F;
  kernels::parallel_ranges(values.size() / kBlock, 1, kBlock, [&](kernels::Range blocks) {
    for (std::size_t i = blocks.begin; i < blocks.end; ++i) transform_block(&values[i * kBlock], deviation);
  });
}

// A tensor shorter than a block takes 53 bits a draw, and leaves the second of a pair to the next such tensor.
double TorchNormal::draw_one() {
  if (const std::optional<double> spare = std::exchange(spare_, std::nullopt)) return *spare;
  const auto uniform = [&] {
    const std::uint64_t high = generator_() & 0x1fffff;
    return static_cast<double>(high << 32 | generator_()) * 0x1p-53;
  };
  const kernels::CosSin direction = kernels::portable_cos_sin(uniform());
  const double length = radius(uniform());
  spare_ = length * direction.sin;
  return length * direction.cos;
}

}  // namespace ckpt
