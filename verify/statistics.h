// The sizes of each weight and of its optimizer state, and what stands out among them.
#pragma once

#include <optional>
#include <string>
#include <vector>

#include "format/file/source.h"

namespace ckpt {

// Over the finite values.
struct WeightStatistics {
  std::size_t storage;
  std::optional<double> rms, min, max;
  std::uint64_t non_finite = 0;  // among the weights and the moments
  std::optional<double> first_moment_rms, second_moment_rms;
  std::optional<double> no_gradient;  // the share of entries whose moments are both zero
  // Of lr x m / (sqrt(v) + eps), corrected for bias at the stored step: the next update if its gradient is like those
  // before. Weight decay is left out.
  std::optional<double> update_rms;
  std::optional<double> update_ratio;  // that over `rms`
  std::vector<std::string> remarks;    // safe to print
};

// For every `trainable` and `frozen` storage, in order. The result is the same on any number of threads.
[[nodiscard]] Result<std::vector<WeightStatistics>> weight_statistics(const Source& source, const Work& work);

[[nodiscard]] std::string statistics_json(const Source& source, const std::vector<WeightStatistics>& statistics);

}  // namespace ckpt
