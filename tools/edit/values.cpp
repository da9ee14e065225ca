#include "tools/edit/values.h"

#include <algorithm>
#include <cmath>

#include "format/layout/checked.h"
#include "format/layout/floats.h"
#include "verify/elements.h"

namespace ckpt::edit {
namespace {

constexpr std::uint64_t kMaxRowElements = 1 << 22;  // a row is held in memory

void from_f64(DType dtype, std::span<const double> values, std::span<std::byte> out) {
  if (dtype == DType::f64) {
    std::ranges::copy(std::as_bytes(values), out.begin());
  } else {
    from_f32(dtype, std::vector<float>(values.begin(), values.end()), out);
  }
}

Result<std::vector<std::byte>> mean_row(const Recipe& recipe, DType dtype, std::uint64_t rows,
                                        std::uint64_t row_elements) {
  const std::uint64_t row_bytes = row_elements * dtype_width(dtype);
  const std::uint64_t batch_rows = std::max<std::uint64_t>(1, 4 * kPieceBytes / row_bytes);
  std::vector<double> sums(row_elements);
  std::vector<double> row(row_elements);
  std::vector<std::byte> bytes;
  double counted = 0;
  for (std::uint64_t first = 0; first < rows; first += batch_rows) {
    bytes.resize(std::min(batch_rows, rows - first) * row_bytes);
    CKPT_TRY(recipe(first * row_bytes, bytes));
    for (std::size_t start = 0; start < bytes.size(); start += row_bytes) {
      to_f64(dtype, std::span(bytes).subspan(start, row_bytes), row);
      if (std::ranges::any_of(row, [](double value) { return value != 0; })) ++counted;
      std::ranges::transform(sums, row, sums.begin(), std::plus());
    }
  }
  for (double& sum : sums) sum /= std::max(counted, 1.0);
  bytes.resize(row_bytes);
  from_f64(dtype, sums, bytes);
  return bytes;
}

}  // namespace

void cast(Part& part, DType dtype) {
  Recipe& recipe = part.recipe(FieldKind::data);
  const DType from = std::exchange(part.storage.dtype, dtype);
  if (!recipe) return;
  recipe = [old = recipe, from, dtype, name = part.storage.name](std::uint64_t start,
                                                                 std::span<std::byte> out) -> Status {
    const std::size_t count = out.size() / dtype_width(dtype);
    std::vector<std::byte> bytes(count * dtype_width(from));
    CKPT_TRY(old(start / dtype_width(dtype) * dtype_width(from), bytes));
    constexpr std::size_t kStretch = 4096;
    std::array<double, kStretch> before;
    std::array<double, kStretch> after;
    for (std::size_t first = 0; first < count; first += kStretch) {
      const std::size_t some = std::min(kStretch, count - first);
      const std::span<std::byte> target = out.subspan(first * dtype_width(dtype), some * dtype_width(dtype));
      to_f64(from, std::span(bytes).subspan(first * dtype_width(from), some * dtype_width(from)),
             std::span(before).first(some));
      from_f64(dtype, std::span(before).first(some), target);
      to_f64(dtype, target, std::span(after).first(some));
      for (std::size_t index = 0; index < some; ++index) {
        if (std::isfinite(after[index]) || !std::isfinite(before[index])) continue;
        return about(name, fail(Code::NonFinite, "{} holds {:.3g}, which is too large for {}. Cast to a wider type.",
                                name, before[index], dtype_name(dtype)));
      }
    }
    return {};
  };
}

Result<Recipe> resized(Recipe old, DType dtype, const Shape& shape, std::uint64_t rows, NewRows fill) {
  const std::uint64_t row_elements = Size::product(std::span(shape).subspan(1)).saturated();
  if (!old || rows <= shape.front() || row_elements == 0) return old;
  if (!converts_to_f32(dtype) || row_elements > kMaxRowElements) {
    return fail(Code::Unsupported,
                "rows can be added only to f64, f32, f16 and bf16, and with at most {} elements each.",
                with_commas(kMaxRowElements));
  }
  auto row = std::make_shared<std::vector<std::byte>>(row_elements * dtype_width(dtype));
  if (fill == NewRows::mean) *row = CKPT_TRY(mean_row(old, dtype, shape.front(), row_elements));
  const std::uint64_t old_bytes = shape.front() * row->size();
  return [old = std::move(old), row, old_bytes](std::uint64_t start, std::span<std::byte> out) -> Status {
    const std::size_t kept = std::min<std::uint64_t>(out.size(), old_bytes - std::min(old_bytes, start));
    if (kept > 0) CKPT_TRY(old(start, out.first(kept)));
    for (std::size_t done = kept; done < out.size();) {
      const std::size_t offset = (start + done) % row->size();
      const std::size_t count = std::min(row->size() - offset, out.size() - done);
      std::copy_n(row->data() + offset, count, out.data() + done);
      done += count;
    }
    return {};
  };
}

}  // namespace ckpt::edit
