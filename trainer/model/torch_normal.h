#pragma once

#include <cstdint>
#include <optional>
#include <random>
#include <span>

namespace ckpt {

// The draws of PyTorch's `normal_` on a CPU, but for the last bits, which in PyTorch differ from CPU to CPU.
class TorchNormal {
 public:
  explicit TorchNormal(std::uint32_t seed) : generator_(seed) {}

  // One tensor, around 0.
  void fill(std::span<float> values, float deviation);

 private:
  void fill_blocks(std::span<float> values, float deviation);
  double draw_one();

  // std::mt19937, in words of 32 bits: its own are 64 bits wide, and slower.
  std::mersenne_twister_engine<std::uint32_t, 32, 624, 397, 31, 0x9908b0df, 11, 0xffffffff, 7, 0x9d2c5680, 15,
                               0xefc60000, 18, 1812433253>
      generator_;
  std::optional<double> spare_;
};

}  // namespace ckpt
