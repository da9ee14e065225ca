// Softmax along a row. Its three sweeps find the row in the cache, so memory sees one read and one write.

namespace ckpt::kernels::CKPT_TARGET {

inline double softmax_row(float* row, std::size_t count, float scale) {
  const std::array<float, kGroup> peaks = reduce_in_lanes(
      count, -kInfinity, [=](Vec peak, std::size_t i, auto lanes) { return maximum(peak, lanes.get(row + i)); });
  const float peak = *std::max_element(peaks.begin(), peaks.end());

  // A long row is summed in stretches, so that its many small terms are not rounded away against a large sum.
  constexpr std::size_t kStretch = 1024;
  double total = 0;
  for (std::size_t first = 0; first < count; first += kStretch) {
    float* const part = row + first;
    const std::size_t some = std::min(kStretch, count - first);
    for_each_wide({0, some}, [=](std::size_t i, auto lanes) {
      lanes.put(exponential(lanes.get(part + i) - broadcast(peak)), part + i);
    });
    total += sum_in_lanes(some, [=](Vec sum, std::size_t i, auto lanes) { return sum + lanes.get(part + i); });
  }
  const auto factor = static_cast<float>(scale / total);
  for_each_vector({0, count},
                  [=](std::size_t i, auto lanes) { lanes.put(lanes.get(row + i) * broadcast(factor), row + i); });
  return peak + portable_log(total);
}

}  // namespace ckpt::kernels::CKPT_TARGET
