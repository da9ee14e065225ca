// The norm of each column of a matrix, which is batch norm. A lane holds one column and sums it in order of rows.

namespace ckpt::kernels::CKPT_TARGET {

// A scale or a bias, or in its absence the same vector of ones or zeros at every index.
class Parameter {
 public:
  static Parameter scale(const float* values, std::size_t first = 0) { return {values, first, kOnes.data()}; }
  static Parameter bias(const float* values, std::size_t first = 0) { return {values, first, kZeros.data()}; }

  [[nodiscard]] const float* at(std::size_t index) const { return data_ + (index & mask_); }

 private:
  static constexpr std::array<float, kGroup> kOnes{1, 1, 1, 1, 1, 1, 1, 1, 1, 1, 1, 1, 1, 1, 1, 1};

  Parameter(const float* values, std::size_t first, const float* neutral)
      : data_(values != nullptr ? values + first : neutral), mask_(values != nullptr ? ~std::size_t{0} : 0) {}

  const float* data_;
  std::size_t mask_;
};

// Columns are taken this many at a time, so that their sums fit the stack and a later pass finds them in the cache.
constexpr std::size_t kStripCols = 256;

template <class Body>
inline void for_each_strip(Range cols, const Body& body) {
  for (std::size_t first = cols.begin; first < cols.end; first += kStripCols) {
    body(Range{first, std::min(cols.end, first + kStripCols)});
  }
}

// Two sums for each column of a strip, indexed from the strip's start.
struct StripSums {
  std::array<float, kStripCols> plain{}, weighted{};
};

// Calls step(plain, weighted, row, col, lanes), which adds to both, for the rows in order.
template <class Step>
inline StripSums sum_down(std::size_t rows, Range strip, const Step& step) {
  constexpr std::size_t kRowsAtOnce = 8;
  StripSums sums;
  for (std::size_t first = 0; first < rows; first += kRowsAtOnce) {
    const std::size_t last = std::min(rows, first + kRowsAtOnce);
    for_each_vector(strip, [&](std::size_t i, auto lanes) {
      Vec plain = load(&sums.plain[i - strip.begin]);
      Vec weighted = load(&sums.weighted[i - strip.begin]);
      for (std::size_t row = first; row < last; ++row) step(plain, weighted, row, i, lanes);
      store(plain, &sums.plain[i - strip.begin]);
      store(weighted, &sums.weighted[i - strip.begin]);
    });
  }
  return sums;
}

inline void keep_parameter_gradients(const NormPass& op, Range strip, const StripSums& sums) {
  if (op.d_bias != nullptr) std::copy_n(sums.plain.begin(), strip.size(), op.d_bias + strip.begin);
  if (op.d_weight != nullptr) std::copy_n(sums.weighted.begin(), strip.size(), op.d_weight + strip.begin);
}

// The sums of the distances from op.mean, and of their squares.
inline StripSums sum_distances(const NormPass& op, Range strip) {
  return sum_down(op.rows, strip, [&](Vec& plain, Vec& squares, std::size_t row, std::size_t i, auto lanes) {
    const Vec centred = lanes.get(op.in + row * op.cols + i) - lanes.get(op.mean + i);
    plain = plain + centred;
    squares = mul_add(centred, centred, squares);
  });
}

inline Vec inverse_deviation(Vec variance, float eps) {
  return broadcast(1.0F) / square_root(variance + broadcast(eps));
}

inline void column_statistics(const NormPass& op, Range strip) {
  if (op.running_mean != nullptr) {
    return for_each_vector(strip, [&](std::size_t i, auto lanes) {
      lanes.put(lanes.get(op.running_mean + i), op.mean + i);
      lanes.put(inverse_deviation(lanes.get(op.running_variance + i), op.eps), op.inverse_deviation + i);
    });
  }
  const Vec count = broadcast(static_cast<float>(op.rows));
  column_sums(op.in, op.rows, op.cols, strip, op.mean);
  for_each_vector(strip, [&](std::size_t i, auto lanes) { lanes.put(lanes.get(op.mean + i) / count, op.mean + i); });
  const StripSums sums = sum_distances(op, strip);
  for_each_vector(strip, [&](std::size_t i, auto lanes) {
    // The distances add up to what the long first sum lost to rounding.
    lanes.put(lanes.get(op.mean + i) + load(&sums.plain[i - strip.begin]) / count, op.mean + i);
    lanes.put(inverse_deviation(load(&sums.weighted[i - strip.begin]) / count, op.eps), op.inverse_deviation + i);
  });
}

template <class Lanes>
inline Vec column_unit(const NormPass& op, std::size_t row, std::size_t i, Lanes lanes) {
  return (lanes.get(op.in + row * op.cols + i) - lanes.get(op.mean + i)) * lanes.get(op.inverse_deviation + i);
}

inline void column_norm_forward(const NormPass& pass, Range cols) {
  const NormPass op = pass;  // a copy that no store can reach stays in registers
  const Parameter weight = Parameter::scale(op.weight);
  const Parameter bias = Parameter::bias(op.bias);
  for_each_strip(cols, [&](Range strip) {
    column_statistics(pass, strip);
    for (std::size_t row = 0; row < op.rows; ++row) {
      for_each_vector(strip, [&](std::size_t i, auto lanes) {
        const Vec out = mul_add(column_unit(op, row, i, lanes), lanes.get(weight.at(i)), lanes.get(bias.at(i)));
        lanes.put(out, op.out + row * op.cols + i);
      });
    }
  });
}

// With u the normalised input: d_in = (d_out - mean(d_out) - u mean(d_out u)) weight / deviation. Running statistics do
// not depend on the input, so with them both means drop out.
inline void column_norm_backward(const NormPass& pass, Range cols) {
  const NormPass op = pass;
  const Parameter weight = Parameter::scale(op.weight);
  const Vec share = broadcast(op.running_mean != nullptr ? 0.0F : -1.0F / static_cast<float>(op.rows));
  for_each_strip(cols, [&](Range strip) {
    const StripSums sums =
        sum_down(op.rows, strip, [&](Vec& plain, Vec& weighted, std::size_t row, std::size_t i, auto lanes) {
          const Vec d_out = lanes.get(op.d_out + row * op.cols + i);
          plain = plain + d_out;
          weighted = mul_add(d_out, column_unit(op, row, i, lanes), weighted);
        });
    keep_parameter_gradients(pass, strip, sums);
    for (std::size_t row = 0; op.d_in != nullptr && row < op.rows; ++row) {
      for_each_vector(strip, [&](std::size_t i, auto lanes) {
        const std::size_t at = row * op.cols + i;
        const Vec explained = mul_add(column_unit(op, row, i, lanes), load(&sums.weighted[i - strip.begin]),
                                      load(&sums.plain[i - strip.begin]));
        const Vec gain = lanes.get(weight.at(i)) * lanes.get(op.inverse_deviation + i);
        const Vec before = op.adds_to_d_in ? lanes.get(op.d_in + at) : broadcast(0.0F);
        lanes.put(mul_add(mul_add(explained, share, lanes.get(op.d_out + at)), gain, before), op.d_in + at);
      });
    }
  });
}

// The squares are summed again, since a variance far below eps cannot be recovered from 1 / deviation.
inline void follow_statistics(const NormPass& op, Range cols, float* mean, float* variance) {
  const auto move = [](float* running, Vec batch, auto lanes) {
    lanes.put(mul_add(batch - lanes.get(running), broadcast(0.1F), lanes.get(running)), running);
  };
  for_each_vector(cols, [&](std::size_t i, auto lanes) { move(mean + i, lanes.get(op.mean + i), lanes); });
  if (op.rows == 1) return;
  for_each_strip(cols, [&](Range strip) {
    const StripSums sums = sum_distances(op, strip);
    for_each_vector(strip, [&](std::size_t i, auto lanes) {
      move(variance + i, load(&sums.weighted[i - strip.begin]) / broadcast(static_cast<float>(op.rows - 1)), lanes);
    });
  });
}

}  // namespace ckpt::kernels::CKPT_TARGET
