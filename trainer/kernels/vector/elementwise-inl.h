// Addition, SwiGLU and rotary positions, each on one row.

namespace ckpt::kernels::CKPT_TARGET {

inline void add(const float* a, const float* b, float* out, Range range) {
  for_each_vector(range, [=](std::size_t i, auto lanes) { lanes.put(lanes.get(a + i) + lanes.get(b + i), out + i); });
}

inline void swiglu_row(std::size_t width, const float* gate_up, float* hidden) {
  for_each_wide({0, width}, [=](std::size_t i, auto lanes) {
    const auto gate = lanes.get(gate_up + i);
    lanes.put(gate * sigmoid_of_minus(broadcast(0.0F) - gate) * lanes.get(gate_up + width + i), hidden + i);
  });
}

// With s = sigmoid(x): silu(x) = x s, and its derivative is s + x s (1 - s).
inline void swiglu_row_backward(std::size_t width, const float* gate_up, const float* d_hidden, float* d_gate_up) {
  for_each_wide({0, width}, [=](std::size_t i, auto lanes) {
    const auto gate = lanes.get(gate_up + i);
    const auto s = sigmoid_of_minus(broadcast(0.0F) - gate);
    const auto silu = gate * s;
    const auto d_out = lanes.get(d_hidden + i);
    lanes.put(d_out * lanes.get(gate_up + width + i) * mul_add(silu, broadcast(1.0F) - s, s), d_gate_up + i);
    lanes.put(d_out * silu, d_gate_up + width + i);
  });
}

inline void rotate_row(float* row, std::size_t heads, std::size_t half, const float* angles, float direction) {
  for (float* head = row; head != row + heads * 2 * half; head += 2 * half) {
    for_each_vector({0, half}, [=](std::size_t i, auto lanes) {
      const Vec cos = lanes.get(angles + i);
      const Vec sin = lanes.get(angles + half + i) * broadcast(direction);
      const Vec x = lanes.get(head + i);
      const Vec y = lanes.get(head + half + i);
      lanes.put(x * cos - y * sin, head + i);
      lanes.put(y * cos + x * sin, head + half + i);
    });
  }
}

}  // namespace ckpt::kernels::CKPT_TARGET
