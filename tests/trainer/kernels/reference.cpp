#include "tests/trainer/kernels/reference.h"

#include <cmath>
#include <numbers>
#include <numeric>

namespace ckpt::testing::reference {
namespace {

double dot(const double* a, const double* b, std::size_t count) { return std::inner_product(a, a + count, b, 0.0); }

double gelu_of(double x) {
  return x / 2 * (1 + std::tanh(std::sqrt(2 / std::numbers::pi) * (x + 0.044715 * x * x * x)));
}

Doubles unit_row(const double* row, std::size_t count) {
  const auto n = static_cast<double>(count);
  const double mean = std::accumulate(row, row + count, 0.0) / n;
  Doubles values(row, row + count);
  for (double& value : values) value -= mean;
  const double deviation = std::sqrt(dot(values.data(), values.data(), count) / n + 1e-5);
  for (double& value : values) value /= deviation;
  return values;
}

void attend(const AttentionShape& shape, std::size_t row, std::size_t head, const Doubles& qkv, const Doubles& d_out,
            Doubles& out, Doubles& d_qkv) {
  const std::size_t size = shape.head_size;
  const std::size_t width = (shape.heads + 2 * shape.kv_heads) * size;
  const std::size_t seen = row % shape.seq + 1;
  const std::size_t query = row * width + head * size;
  const std::size_t keys = (row + 1 - seen) * width + (shape.heads + head * shape.kv_heads / shape.heads) * size;
  const std::size_t values = keys + shape.kv_heads * size;
  const std::size_t result = (row * shape.heads + head) * size;
  const double scale = 1 / std::sqrt(static_cast<double>(size));

  Doubles scores(seen);
  Doubles d_weights(seen);
  for (std::size_t t = 0; t < seen; ++t) {
    scores[t] = dot(&qkv[query], &qkv[keys + t * width], size) * scale;
    d_weights[t] = dot(&d_out[result], &qkv[values + t * width], size);
  }
  const Doubles weights = softmax(scores);
  const double expected = dot(weights.data(), d_weights.data(), seen);
  for (std::size_t t = 0; t < seen; ++t) {
    const double d_score = weights[t] * (d_weights[t] - expected) * scale;
    for (std::size_t i = 0; i < size; ++i) {
      out[result + i] += weights[t] * qkv[values + t * width + i];
      d_qkv[values + t * width + i] += weights[t] * d_out[result + i];
      d_qkv[keys + t * width + i] += d_score * qkv[query + i];
      d_qkv[query + i] += d_score * qkv[keys + t * width + i];
    }
  }
}

}  // namespace

Doubles transposed(const Doubles& matrix, std::size_t cols) {
  const std::size_t rows = matrix.size() / cols;
  Doubles out(matrix.size());
  for (std::size_t i = 0; i < matrix.size(); ++i) out[i % cols * rows + i / cols] = matrix[i];
  return out;
}

Doubles linear(const Doubles& a, const Doubles& b, std::size_t depth, const Doubles& bias) {
  const std::size_t cols = b.size() / depth;
  Doubles out(a.size() / depth * cols);
  for (std::size_t i = 0; i < out.size(); ++i) {
    out[i] = dot(&a[i / cols * depth], &b[i % cols * depth], depth) + (bias.empty() ? 0 : bias[i % cols]);
  }
  return out;
}

Doubles plus(Doubles a, const Doubles& b) {
  for (std::size_t i = 0; i < a.size(); ++i) a[i] += b[i];
  return a;
}

Doubles gelu(Doubles values) {
  for (double& value : values) value = gelu_of(value);
  return values;
}

Doubles gelu_slope(Doubles values) {
  constexpr double kStep = 1e-5;
  for (double& value : values) value = (gelu_of(value + kStep) - gelu_of(value - kStep)) / (2 * kStep);
  return values;
}

Doubles softmax(Doubles row) {
  const double peak = *std::max_element(row.begin(), row.end());
  for (double& value : row) value = std::exp(value - peak);
  const double total = std::accumulate(row.begin(), row.end(), 0.0);
  for (double& value : row) value /= total;
  return row;
}

double cross_entropy(const Doubles& logits, std::span<const std::int32_t> targets) {
  const std::size_t classes = logits.size() / targets.size();
  double total = 0;
  for (std::size_t row = 0; row < targets.size(); ++row) {
    const double* const first = &logits[row * classes];
    total -= std::log(softmax({first, first + classes})[targets[row]]);
  }
  return total / static_cast<double>(targets.size());
}

Doubles layer_norm(const Doubles& in, const Doubles& weight, const Doubles& bias) {
  const std::size_t cols = weight.size();
  Doubles out;
  for (std::size_t first = 0; first < in.size(); first += cols) {
    const Doubles unit = unit_row(&in[first], cols);
    for (std::size_t i = 0; i < cols; ++i) out.push_back(unit[i] * weight[i] + bias[i]);
  }
  return out;
}

std::vector<Doubles> attention(const AttentionShape& shape, const Doubles& qkv, Doubles d_out) {
  Doubles out(shape.batch * shape.seq * shape.heads * shape.head_size);
  Doubles d_qkv(qkv.size());
  d_out.resize(out.size());
  for (std::size_t row = 0; row < shape.batch * shape.seq; ++row) {
    for (std::size_t head = 0; head < shape.heads; ++head) attend(shape, row, head, qkv, d_out, out, d_qkv);
  }
  return {out, d_qkv};
}

}  // namespace ckpt::testing::reference
