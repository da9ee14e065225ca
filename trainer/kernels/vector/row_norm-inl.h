// The norm of each run of a matrix's rows: layer and RMS norm, whose rows are one run, and group norm. A long run is
// summed in kGroup lanes. Short ones are transposed and normalised as columns. Which it is depends on the shape alone.

namespace ckpt::kernels::CKPT_TARGET {

constexpr std::size_t kShortRun = 48;
constexpr std::size_t kRunsAtOnce = 32;
using RunTile = std::array<float, kShortRun * kRunsAtOnce>;

inline bool has_short_runs(const NormPass& op) { return op.groups > 1 && op.cols / op.groups <= kShortRun; }

// Transposes the input's runs into `tile`, and returns their norm as one of columns, without scale or bias.
inline NormPass as_columns(const NormPass& op, Range runs, RunTile& tile) {
  const std::size_t length = op.cols / op.groups;
  transpose(op.in + runs.begin * length, length, runs.size(), length, tile.data(), runs.size());
  return {.rows = length,
          .cols = runs.size(),
          .eps = op.eps,
          .in = tile.data(),
          .out = tile.data(),
          .mean = op.mean + runs.begin,
          .inverse_deviation = op.inverse_deviation + runs.begin};
}

// Calls body(index in the matrix, column, lanes) for the elements of the runs.
template <class Body>
inline void for_each_in_runs(const NormPass& op, Range runs, const Body& body) {
  const std::size_t cols = op.cols;
  const Range all{runs.begin * (cols / op.groups), runs.end * (cols / op.groups)};
  for (std::size_t start = all.begin / cols * cols; start < all.end; start += cols) {
    for_each_vector({std::max(all.begin, start) - start, std::min(all.end - start, cols)},
                    [&](std::size_t i, auto lanes) { body(start + i, i, lanes); });
  }
}

inline void short_runs_forward(const NormPass& op, Range runs) {
  RunTile tile;
  const NormPass columns = as_columns(op, runs, tile);
  column_norm_forward(columns, {0, runs.size()});
  transpose(tile.data(), runs.size(), columns.rows, runs.size(), op.out + runs.begin * columns.rows, columns.rows);
  const Parameter weight = Parameter::scale(op.weight);
  const Parameter bias = Parameter::bias(op.bias);
  for_each_in_runs(op, runs, [=, out = op.out](std::size_t at, std::size_t i, auto lanes) {
    lanes.put(mul_add(lanes.get(out + at), lanes.get(weight.at(i)), lanes.get(bias.at(i))), out + at);
  });
}

inline void short_runs_backward(const NormPass& op, Range runs) {
  RunTile tile, gradient, flat;
  NormPass columns = as_columns(op, runs, tile);
  const std::size_t length = columns.rows;
  const std::size_t start = runs.begin * length;
  const Parameter weight = Parameter::scale(op.weight);
  for_each_in_runs(op, runs, [&](std::size_t at, std::size_t i, auto lanes) {
    lanes.put(lanes.get(op.d_out + at) * lanes.get(weight.at(i)), &flat[at - start]);
  });
  transpose(flat.data(), length, runs.size(), length, gradient.data(), runs.size());
  columns.d_out = columns.d_in = gradient.data();
  column_norm_backward(columns, {0, runs.size()});
  float* const d_in = op.d_in + start;
  transpose(gradient.data(), runs.size(), length, runs.size(), op.adds_to_d_in ? flat.data() : d_in, length);
  if (op.adds_to_d_in) add(d_in, flat.data(), d_in, {0, runs.size() * length});
}

inline void long_run_forward(const NormPass& op, std::size_t run, std::size_t first_col, std::size_t length) {
  const float* const in = op.in + run * length;
  float* const out = op.out + run * length;
  const auto count = static_cast<float>(length);
  const auto add_input = [=](Vec sum, std::size_t i, auto lanes) { return sum + lanes.get(in + i); };
  const float mean = op.centres ? sum_in_lanes(length, add_input) / count : 0.0F;
  const float squares = sum_in_lanes(length, [=](Vec sum, std::size_t i, auto lanes) {
    const Vec centred = lanes.get(in + i) - broadcast(mean);
    return mul_add(centred, centred, sum);
  });
  const float inverse = 1.0F / std::sqrt(squares / count + op.eps);
  op.mean[run] = mean;
  op.inverse_deviation[run] = inverse;
  const Parameter weight = Parameter::scale(op.weight, first_col);
  const Parameter bias = Parameter::bias(op.bias, first_col);
  for_each_vector({0, length}, [=](std::size_t i, auto lanes) {
    const Vec unit = (lanes.get(in + i) - broadcast(mean)) * broadcast(inverse);
    lanes.put(mul_add(unit, lanes.get(weight.at(i)), lanes.get(bias.at(i))), out + i);
  });
}

// With g = d_out * weight and u the normalised input: d_in = (g - mean(g) - u mean(g u)) / deviation. RMS norm has no
// mean(g).
inline void long_run_backward(const NormPass& op, std::size_t run, std::size_t first_col, std::size_t length) {
  const float* const in = op.in + run * length;
  const float* const d_out = op.d_out + run * length;
  float* const d_in = op.d_in + run * length;
  const auto count = static_cast<float>(length);
  const float mean = op.mean[run];
  const float inverse = op.inverse_deviation[run];
  const bool adds = op.adds_to_d_in;
  const Parameter weight = Parameter::scale(op.weight, first_col);
  const auto unit = [=](std::size_t i, auto lanes) {
    return (lanes.get(in + i) - broadcast(mean)) * broadcast(inverse);
  };
  const auto add_gradient = [=](Vec sum, std::size_t i, auto lanes) {
    return mul_add(lanes.get(d_out + i), lanes.get(weight.at(i)), sum);
  };
  const float shift = op.centres ? sum_in_lanes(length, add_gradient) / count : 0.0F;
  const float along = sum_in_lanes(length, [=](Vec sum, std::size_t i, auto lanes) {
    return mul_add(lanes.get(d_out + i) * lanes.get(weight.at(i)), unit(i, lanes), sum);
  });
  const float stretch = along / count;
  for_each_vector({0, length}, [=](std::size_t i, auto lanes) {
    const Vec centred = mul_add(lanes.get(d_out + i), lanes.get(weight.at(i)), broadcast(-shift));
    const Vec before = adds ? lanes.get(d_in + i) : broadcast(0.0F);
    lanes.put(mul_add(mul_add(unit(i, lanes), broadcast(-stretch), centred), broadcast(inverse), before), d_in + i);
  });
}

template <auto kShortRuns, auto kLongRun>
inline void for_each_run(const NormPass& op, Range rows) {
  if (has_short_runs(op)) {
    const std::size_t end = rows.end * op.groups;
    for (std::size_t run = rows.begin * op.groups; run < end; run += kRunsAtOnce) {
      kShortRuns(op, {run, std::min(end, run + kRunsAtOnce)});
    }
    return;
  }
  const std::size_t length = op.cols / op.groups;
  for (std::size_t row = rows.begin; row < rows.end; ++row) {
    for (std::size_t group = 0; group < op.groups; ++group)
      kLongRun(op, row * op.groups + group, group * length, length);
  }
}

inline void row_norm_forward(const NormPass& op, Range rows) {
  for_each_run<short_runs_forward, long_run_forward>(op, rows);
}

inline void row_norm_backward_input(const NormPass& op, Range rows) {
  for_each_run<short_runs_backward, long_run_backward>(op, rows);
}

inline void row_norm_backward_parameters(const NormPass& op, Range cols) {
  const std::size_t length = op.cols / op.groups;
  for (std::size_t group = cols.begin / length; group * length < cols.end; ++group) {
    const auto step = [&](Vec& plain, Vec& weighted, std::size_t row, std::size_t i, auto lanes) {
      // Lanes past the strip are dropped, so a tail may read on into the next group.
      const auto get = [&](const float* from) { return i + kLanes <= op.cols ? load(from) : lanes.get(from); };
      const std::size_t run = row * op.groups + group;
      const Vec d_out = get(op.d_out + row * op.cols + i);
      const Vec centred = get(op.in + row * op.cols + i) - broadcast(op.mean[run]);
      plain = plain + d_out;
      weighted = mul_add(d_out, centred * broadcast(op.inverse_deviation[run]), weighted);
    };
    for_each_strip({std::max(cols.begin, group * length), std::min(cols.end, (group + 1) * length)},
                   [&](Range strip) { keep_parameter_gradients(op, strip, sum_down(op.rows, strip, step)); });
  }
}

}  // namespace ckpt::kernels::CKPT_TARGET
