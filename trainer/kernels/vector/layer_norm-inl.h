// Layer norm. Sums along a row are formed in kGroup lanes, and sums down a column in order of rows.

namespace ckpt::kernels::CKPT_TARGET {

inline Vec normalised(Vec in, const float* statistics) {
  return (in - broadcast(statistics[0])) * broadcast(statistics[1]);
}

inline void norm_forward(const LayerNorm& op, Range rows) {
  const std::size_t cols = op.channels;
  const float* const weight = op.weight;
  const float* const bias = op.bias;
  for (std::size_t row = rows.begin; row < rows.end; ++row) {
    const float* const in = op.in + row * cols;
    float* const out = op.out + row * cols;
    const float total = sum_in_lanes(cols, [=](Vec sum, std::size_t i, auto lanes) { return sum + lanes.get(in + i); });
    const float mean = total / static_cast<float>(cols);
    const float squares = sum_in_lanes(cols, [=](Vec sum, std::size_t i, auto lanes) {
      const Vec centred = lanes.get(in + i) - broadcast(mean);
      return mul_add(centred, centred, sum);
    });
    const std::array statistics{mean, 1.0F / std::sqrt(squares / static_cast<float>(cols) + op.eps)};
    std::copy(statistics.begin(), statistics.end(), op.statistics + 2 * row);
    for_each_vector({0, cols}, [=](std::size_t i, auto lanes) {
      const Vec unit = normalised(lanes.get(in + i), statistics.data());
      lanes.put(mul_add(unit, lanes.get(weight + i), lanes.get(bias + i)), out + i);
    });
  }
}

// With g = d_out * weight and u the normalised input: d_in = (g - mean(g) - u mean(g u)) / deviation.
inline void norm_backward_input(const LayerNorm& op, const LayerNormGradients& gradients, Range rows) {
  const std::size_t cols = op.channels;
  const float* const weight = op.weight;
  const bool adds = gradients.adds_to_d_in;
  for (std::size_t row = rows.begin; row < rows.end; ++row) {
    const float* const in = op.in + row * cols;
    const float* const d_out = gradients.d_out + row * cols;
    float* const d_in = gradients.d_in + row * cols;
    const std::array statistics{op.statistics[2 * row], op.statistics[2 * row + 1]};
    const float shift = dot(d_out, weight, cols) / static_cast<float>(cols);
    const float along = sum_in_lanes(cols, [=](Vec sum, std::size_t i, auto lanes) {
      const Vec unit = normalised(lanes.get(in + i), statistics.data());
      return mul_add(lanes.get(d_out + i) * lanes.get(weight + i), unit, sum);
    });
    const float stretch = along / static_cast<float>(cols);
    for_each_vector({0, cols}, [=](std::size_t i, auto lanes) {
      const Vec unit = normalised(lanes.get(in + i), statistics.data());
      const Vec centred = mul_add(lanes.get(d_out + i), lanes.get(weight + i), broadcast(-shift));
      const Vec before = adds ? lanes.get(d_in + i) : broadcast(0.0F);
      lanes.put(mul_add(mul_add(unit, broadcast(-stretch), centred), broadcast(statistics[1]), before), d_in + i);
    });
  }
}

inline void norm_backward_parameters(const LayerNorm& op, const LayerNormGradients& gradients, Range cols) {
  constexpr std::size_t kRowsAtOnce = 8;
  float* const d_weight = gradients.d_weight;
  float* const d_bias = gradients.d_bias;
  for (std::size_t first = 0; first < op.rows; first += kRowsAtOnce) {
    const std::size_t last = std::min(op.rows, first + kRowsAtOnce);
    for_each_vector(cols, [&](std::size_t i, auto lanes) {
      Vec weight_sum = first != 0 && d_weight != nullptr ? lanes.get(d_weight + i) : broadcast(0.0F);
      Vec bias_sum = first != 0 && d_bias != nullptr ? lanes.get(d_bias + i) : broadcast(0.0F);
      for (std::size_t row = first; row < last; ++row) {
        const std::size_t at = row * op.channels + i;
        const Vec d_out = lanes.get(gradients.d_out + at);
        weight_sum = mul_add(d_out, normalised(lanes.get(op.in + at), op.statistics + 2 * row), weight_sum);
        bias_sum = bias_sum + d_out;
      }
      if (d_weight != nullptr) lanes.put(weight_sum, d_weight + i);
      if (d_bias != nullptr) lanes.put(bias_sum, d_bias + i);
    });
  }
}

}  // namespace ckpt::kernels::CKPT_TARGET
