#include "trainer/kernels/elementwise.h"

#include <cmath>

#include "trainer/kernels/kernel_set.h"
#include "trainer/kernels/scalar_math.h"

namespace ckpt {

using namespace kernels;

namespace {

void rotate(const Rotation& op, float* values, float direction) {
  parallel_ranges(op.rows, 1, op.heads * op.head_size, [&](Range rows) {
    for (std::size_t row = rows.begin; row < rows.end; ++row) {
      const float* const angles = op.angles + row % op.seq * op.head_size;
      active_kernels().rotate(values + row * op.stride, op.heads, op.head_size / 2, angles, direction);
    }
  });
}

}  // namespace

void add_into(std::span<float> sums, const float* terms) {
  parallel_ranges(sums.size(), kGroup, 1,
                  [&](Range range) { active_kernels().add(sums.data(), terms, sums.data(), range); });
}

void narrow_to_bf16(std::span<const float> values, Bf16* out) {
  parallel_ranges(values.size(), 2 * kGroup, 1,
                  [&](Range range) { active_kernels().narrow(values.data(), range, out); });
}

void widen_from_bf16(const Bf16* values, std::span<float> out) {
  parallel_ranges(out.size(), 2 * kGroup, 1, [&](Range range) {
    active_kernels().widen({values, DType::bf16}, range, out.data() + range.begin);
  });
}

void swiglu_forward(std::size_t rows, std::size_t width, const float* gate_up, float* hidden) {
  parallel_ranges(rows, 1, 4 * width, [&](Range range) {
    for (std::size_t row = range.begin; row < range.end; ++row) {
      active_kernels().swiglu_forward(width, gate_up + row * 2 * width, hidden + row * width);
    }
  });
}

void swiglu_backward(std::size_t rows, std::size_t width, const float* gate_up, const float* d_hidden,
                     float* d_gate_up) {
  parallel_ranges(rows, 1, 4 * width, [&](Range range) {
    for (std::size_t row = range.begin; row < range.end; ++row) {
      const std::size_t at = row * width;
      active_kernels().swiglu_backward(width, gate_up + 2 * at, d_hidden + at, d_gate_up + 2 * at);
    }
  });
}

void rotary_angles(double theta, const std::optional<RotaryScaling>& scaling, std::size_t head_size, std::size_t first,
                   std::size_t count, float* angles) {
  const std::size_t half = head_size / 2;
  for (std::size_t i = 0; i < half; ++i) {
    const float exponent = static_cast<float>(i) / static_cast<float>(half);
    const float plain = 1 / static_cast<float>(portable_exp(portable_log(theta) * exponent));
    const float frequency = scaling ? scaling->scaled(plain) : plain;
    for (std::size_t row = 0; row < count; ++row) {
      const double turns = static_cast<float>(first + row) * frequency * (std::numbers::inv_pi / 2);
      const CosSin angle = portable_cos_sin(turns - std::floor(turns));
      angles[row * head_size + i] = static_cast<float>(angle.cos);
      angles[row * head_size + half + i] = static_cast<float>(angle.sin);
    }
  }
}

void rotate_forward(const Rotation& op, float* values) { rotate(op, values, 1); }
void rotate_backward(const Rotation& op, float* gradients) { rotate(op, gradients, -1); }

}  // namespace ckpt
