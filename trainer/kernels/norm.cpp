#include "trainer/kernels/norm.h"

#include <algorithm>
#include <numeric>

#include "format/layout/checked.h"
#include "trainer/kernels/kernel_set.h"

namespace ckpt {

using namespace kernels;

namespace {

using Axes = std::vector<std::size_t>;

Status check_spec(const NormSpec& spec) {
  const std::size_t rank = spec.shape.size();
  if (!(Size::product(spec.shape) * sizeof(float)).get()) {
    return fail(Code::ElementCountOverflow, "a norm's input has more elements than memory can hold.");
  }
  if (spec.axes.empty()) return fail(Code::ShapeMismatch, "a norm needs at least one axis to take statistics over.");
  for (const std::size_t axis : spec.axes) {
    if (axis >= rank) return fail(Code::ShapeMismatch, "a norm names axis {}, but its input has rank {}.", axis, rank);
    if (std::ranges::count(spec.axes, axis) > 1) return fail(Code::ShapeMismatch, "a norm names axis {} twice.", axis);
    if (spec.shape[axis] == 0) return fail(Code::ShapeMismatch, "axis {} is empty, so it has no statistics.", axis);
  }
  if (spec.kind != NormKind::group) {
    if (spec.groups == 1) return {};
    return fail(Code::ShapeMismatch, "only group norm has groups, but this norm asks for {}.", spec.groups);
  }
  if (std::ranges::count(spec.axes, spec.channel_axis) == 0) {
    return fail(Code::ShapeMismatch, "the channel axis {} is not among group norm's axes.", spec.channel_axis);
  }
  if (const std::uint64_t channels = spec.shape[spec.channel_axis]; spec.groups == 0 || channels % spec.groups != 0) {
    return fail(Code::ShapeMismatch, "{} channels cannot be cut into {} equal groups.", channels, spec.groups);
  }
  return {};
}

Shape sizes_of(const Shape& shape, const Axes& axes) {
  Shape sizes;
  for (const std::size_t axis : axes) sizes.push_back(shape[axis]);
  return sizes;
}

std::size_t elements_of(const Shape& shape) { return Size::product(shape).saturated(); }

}  // namespace

Result<NormShape> NormShape::infer(const NormSpec& spec) {
  CKPT_TRY(check_spec(spec));
  const bool grouped = spec.kind == NormKind::group;
  Axes taken, others;
  for (std::size_t axis = 0; axis < spec.shape.size(); ++axis) {
    Axes& axes = std::ranges::count(spec.axes, axis) != 0 ? taken : others;
    axes.insert(grouped && axis == spec.channel_axis ? axes.begin() : axes.end(), axis);
  }
  const Axes& down = spec.kind == NormKind::batch ? taken : others;
  const Axes& across = spec.kind == NormKind::batch ? others : taken;

  NormShape shape;
  shape.kind_ = spec.kind;
  shape.output_ = spec.shape;
  shape.statistics_ = sizes_of(spec.shape, others);
  shape.parameters_ = sizes_of(spec.shape, across);
  shape.rows_ = elements_of(sizes_of(spec.shape, down));
  shape.cols_ = elements_of(shape.parameters_);
  if (grouped) {
    shape.statistics_.push_back(spec.groups);
    shape.parameters_.resize(1);
    shape.groups_ = spec.groups;
    shape.repeats_ = shape.cols_ / shape.parameters_[0];
  }
  shape.order_ = down;
  shape.order_.insert(shape.order_.end(), across.begin(), across.end());
  std::erase_if(shape.order_, [&](std::size_t axis) { return spec.shape[axis] == 1; });
  if (std::ranges::is_sorted(shape.order_)) shape.order_.clear();
  return shape;
}

// A norm's operands as the vector code takes them. Those that are not in that form already pass through copies.
class NormMatrix {
 public:
  explicit NormMatrix(const Norm& op) : shape_(op.shape), set_(active_kernels()) {
    pass_ = {.rows = shape_.rows_,
             .cols = shape_.cols_,
             .groups = shape_.groups_,
             .centres = shape_.kind_ != NormKind::rms,
             .eps = op.eps,
             .in = gathered(op.in),
             .weight = repeated(op.weight),
             .bias = repeated(op.bias),
             .mean = op.statistics,
             .inverse_deviation = op.statistics + elements_of(shape_.statistics_),
             .running_mean = op.running_mean,
             .running_variance = op.running_variance};
  }

  void forward(float* out) {
    pass_.out = moves() ? copy_of(pass_.rows * pass_.cols) : out;
    if (shape_.kind_ == NormKind::batch) {
      by_cols(set_.column_norm_forward);
    } else {
      by_rows(set_.row_norm_forward);
    }
    scatter(pass_.out, out, false);
  }

  void backward(const NormGradients& gradients) {
    const auto per_column = [&](float* sums) {
      return sums != nullptr && shape_.repeats_ > 1 ? copy_of(pass_.cols) : sums;
    };
    pass_.d_out = gathered(gradients.d_out);
    pass_.d_in = gradients.d_in != nullptr && moves() ? copy_of(pass_.rows * pass_.cols) : gradients.d_in;
    pass_.d_weight = per_column(gradients.d_weight);
    pass_.d_bias = per_column(gradients.d_bias);
    pass_.adds_to_d_in = gradients.adds_to_d_in && !moves();
    if (shape_.kind_ == NormKind::batch) {
      by_cols(set_.column_norm_backward);
    } else {
      if (pass_.d_in != nullptr) by_rows(set_.row_norm_backward_input);
      if (pass_.d_weight != nullptr || pass_.d_bias != nullptr) by_cols(set_.row_norm_backward_parameters);
    }
    scatter(pass_.d_in, gradients.d_in, gradients.adds_to_d_in);
    sum_repeats(pass_.d_weight, gradients.d_weight);
    sum_repeats(pass_.d_bias, gradients.d_bias);
  }

  void follow(float* mean, float* variance) const {
    by_cols([&](const NormPass& pass, Range cols) { set_.follow_statistics(pass, cols, mean, variance); });
  }

 private:
  template <class Kernel>
  void by_rows(const Kernel& kernel) const {
    parallel_ranges(pass_.rows, 1, pass_.cols, [&](Range rows) { kernel(pass_, rows); });
  }

  template <class Kernel>
  void by_cols(const Kernel& kernel) const {
    parallel_ranges(pass_.cols, kGroup, pass_.rows, [&](Range cols) { kernel(pass_, cols); });
  }

  [[nodiscard]] bool moves() const { return !shape_.order_.empty(); }
  float* copy_of(std::size_t floats) { return copies_.emplace_back(floats).data(); }

  // Calls body(index in the matrix, index in the tensor) for every element.
  template <class Body>
  void for_each_element(const Body& body) const {
    const Shape& sizes = shape_.output_;
    Shape strides(sizes.size(), 1);
    for (std::size_t axis = sizes.size() - 1; axis > 0; --axis) strides[axis - 1] = strides[axis] * sizes[axis];
    const std::size_t last = shape_.order_.back();
    parallel_ranges(elements_of(sizes) / std::max<std::size_t>(sizes[last], 1), 1, sizes[last], [&](Range lines) {
      for (std::size_t line = lines.begin; line < lines.end; ++line) {
        std::size_t start = 0;
        std::size_t rest = line;
        for (auto axis = shape_.order_.rbegin() + 1; axis != shape_.order_.rend(); rest /= sizes[*axis++]) {
          start += rest % sizes[*axis] * strides[*axis];
        }
        for (std::size_t i = 0; i < sizes[last]; ++i) body(line * sizes[last] + i, start + i * strides[last]);
      }
    });
  }

  const float* gathered(const float* tensor) {
    if (!moves()) return tensor;
    float* const matrix = copy_of(elements_of(shape_.output_));
    for_each_element([=](std::size_t to, std::size_t from) { matrix[to] = tensor[from]; });
    return matrix;
  }

  void scatter(const float* matrix, float* tensor, bool adds) const {
    if (matrix == tensor) return;
    for_each_element(
        [=](std::size_t from, std::size_t to) { tensor[to] = adds ? tensor[to] + matrix[from] : matrix[from]; });
  }

  const float* repeated(const float* parameter) {
    if (parameter == nullptr || shape_.repeats_ == 1) return parameter;
    float* const per_column = copy_of(shape_.cols_);
    for (std::size_t col = 0; col < shape_.cols_; ++col) per_column[col] = parameter[col / shape_.repeats_];
    return per_column;
  }

  void sum_repeats(const float* per_column, float* sums) const {
    if (per_column == sums) return;
    const std::size_t repeats = shape_.repeats_;
    parallel_ranges(shape_.parameters_[0], 1, repeats, [&](Range channels) {
      for (std::size_t i = channels.begin; i < channels.end; ++i) {
        sums[i] = static_cast<float>(std::accumulate(per_column + i * repeats, per_column + (i + 1) * repeats, 0.0));
      }
    });
  }

  const NormShape& shape_;
  const KernelSet& set_;
  std::vector<std::vector<float>> copies_;
  NormPass pass_{};
};

void norm_forward(const Norm& op) { NormMatrix(op).forward(op.out); }

void norm_backward(const Norm& op, const NormGradients& gradients) { NormMatrix(op).backward(gradients); }

void update_running_statistics(const Norm& op, float* mean, float* variance) { NormMatrix(op).follow(mean, variance); }

}  // namespace ckpt
