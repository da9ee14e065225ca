#include "format/view/view.h"

#include <algorithm>

namespace ckpt {
namespace {

// A block of a tensor whose elements follow each other in row-major order.
struct Block {
  Shape origin;
  Shape extent;
  std::uint64_t elements;
};

// The largest such block that starts at element `first` and has at most `most` elements.
Block block_at(const Shape& shape, const Strides& dense, std::uint64_t first, std::uint64_t most) {
  Block block{Shape(shape.size()), shape, 1};
  bool cut = false;
  for (std::size_t axis = 0; axis < shape.size() && !cut; ++axis) {
    block.origin[axis] = first / dense[axis] % shape[axis];
    cut = first % dense[axis] == 0 && dense[axis] <= most;
    block.extent[axis] = cut ? std::min(shape[axis] - block.origin[axis], most / dense[axis]) : 1;
    block.elements = block.extent[axis] * dense[axis];
  }
  return block;
}

struct Overlap {
  std::vector<Axis> axes;
  std::uint64_t from;  // element of the part's blob
  std::uint64_t to;    // element of the block
};

std::optional<Overlap> overlap_of(const View::Part& part, const Block& block, const Strides& dense) {
  Overlap overlap{{}, part.offset, 0};
  for (std::size_t axis = 0; axis < dense.size(); ++axis) {
    const std::uint64_t low = std::max(part.origin[axis], block.origin[axis]);
    const std::uint64_t high = std::min(part.origin[axis] + part.shape[axis], block.origin[axis] + block.extent[axis]);
    if (low >= high) return std::nullopt;
    overlap.axes.push_back({high - low, part.strides[axis], dense[axis]});
    overlap.from += (low - part.origin[axis]) * part.strides[axis];
    overlap.to += (low - block.origin[axis]) * dense[axis];
  }
  return overlap;
}

class ConstantBlob final : public Blob {
 public:
  explicit ConstantBlob(std::string bytes) : bytes_(std::move(bytes)) {}
  [[nodiscard]] std::uint64_t size() const override { return bytes_.size(); }
  [[nodiscard]] Status read(std::uint64_t offset, std::span<std::byte> out) const override {
    std::ranges::copy(std::as_bytes(std::span(bytes_)).subspan(offset, out.size()), out.begin());
    return {};
  }

 private:
  std::string bytes_;
};

class ViewBlob final : public Blob {
 public:
  explicit ViewBlob(View view) : view_(std::move(view)) {}
  [[nodiscard]] std::uint64_t size() const override { return view_.bytes(); }
  [[nodiscard]] Status read(std::uint64_t offset, std::span<std::byte> out) const override {
    return view_.read(offset / dtype_width(view_.dtype), out);
  }

 private:
  View view_;
};

bool is_dense(const View& view) {
  return view.parts.size() == 1 && view.parts[0].shape == view.shape &&
         view.parts[0].strides == dense_strides(view.shape);
}

}  // namespace

AxisOrder View::stride_order() const {
  return parts.size() == 1 ? stride_order_of(parts[0].shape, parts[0].strides) : AxisOrder();
}

Status View::read(std::uint64_t first, std::span<std::byte> out) const {
  const std::uint64_t width = dtype_width(dtype);
  if (out.empty()) return {};
  if (is_dense(*this)) return parts[0].blob->read((parts[0].offset + first) * width, out);
  std::uint64_t covered = 0;
  for (const Part& part : parts) covered += Size::product(part.shape).saturated();
  if (parts.empty() || covered != elements()) std::ranges::fill(out, std::byte{0});
  const Strides dense = dense_strides(shape);
  while (!out.empty() && !parts.empty()) {
    const Block block = block_at(shape, dense, first, out.size() / width);
    for (const Part& part : parts) {
      std::optional<Overlap> overlap = overlap_of(part, block, dense);
      if (!overlap) continue;
      const ReadBytes from_blob = std::bind_front(&Blob::read, part.blob.get());
      CKPT_TRY(gather(from_blob, width, std::move(overlap->axes), overlap->from, out.data() + overlap->to * width));
    }
    first += block.elements;
    out = out.subspan(block.elements * width);
  }
  return {};
}

View dense_view(std::shared_ptr<const Blob> blob, DType dtype, const Shape& shape, std::uint64_t offset) {
  return {dtype, shape, {{std::move(blob), offset, shape, dense_strides(shape), Shape(shape.size())}}};
}

View constant_view(std::string bytes, DType dtype, const Shape& shape) {
  return dense_view(std::make_shared<ConstantBlob>(std::move(bytes)), dtype, shape);
}

std::shared_ptr<const Blob> as_blob(View view) { return std::make_shared<ViewBlob>(std::move(view)); }

View box(View view, const Shape& origin, const Shape& extent) {
  View cut{view.dtype, extent, {}};
  for (View::Part& part : view.parts) {
    const std::optional<Overlap> overlap = overlap_of(part, {origin, extent, 0}, part.strides);
    if (!overlap) continue;
    part.offset = overlap->from;
    for (std::size_t axis = 0; axis < extent.size(); ++axis) {
      part.shape[axis] = overlap->axes[axis].extent;
      part.origin[axis] -= std::min(part.origin[axis], origin[axis]);
    }
    cut.parts.push_back(std::move(part));
  }
  return cut;
}

View permute(View view, const AxisOrder& order) {
  const auto reorder = [&](Shape& axes) {
    const Shape before = axes;
    for (std::size_t place = 0; place < order.size(); ++place) axes[place] = before[order[place]];
  };
  reorder(view.shape);
  for (View::Part& part : view.parts) {
    for (Shape* axes : {&part.shape, &part.strides, &part.origin}) reorder(*axes);
  }
  return view;
}

View reshape(View view, const Shape& shape) {
  const DType dtype = view.dtype;
  if (view.shape == shape) return view;
  if (view.parts.empty()) return {dtype, shape, {}};
  if (is_dense(view)) return dense_view(view.parts[0].blob, dtype, shape, view.parts[0].offset);
  return dense_view(as_blob(std::move(view)), dtype, shape);
}

View repeat(View view, std::uint64_t count) {
  view.shape.insert(view.shape.begin(), count);
  for (View::Part& part : view.parts) {
    // One copy lies outside all other axes, so that the part keeps its stride order.
    const std::uint64_t stride = count == 1 ? reach_of(part.shape, part.strides, 0).saturated() : 0;
    part.shape.insert(part.shape.begin(), count);
    part.strides.insert(part.strides.begin(), stride);
    part.origin.insert(part.origin.begin(), 0);
  }
  return view;
}

View concatenate(std::vector<View> views, std::size_t axis) {
  View whole{views.front().dtype, views.front().shape, {}};
  whole.shape[axis] = 0;
  for (View& view : views) {
    for (View::Part& part : view.parts) whole.parts.emplace_back(std::move(part)).origin[axis] += whole.shape[axis];
    whole.shape[axis] += view.shape[axis];
  }
  return whole;
}

View stack(std::vector<View> views) {
  for (View& view : views) view = repeat(std::move(view), 1);
  return concatenate(std::move(views), 0);
}

Status BandCache::read(const View& view, std::uint64_t first, std::span<std::byte> out) const {
  const auto permuted = [](const View::Part& part) { return !stride_order_of(part.shape, part.strides).empty(); };
  if (out.size() == view.bytes() || std::ranges::none_of(view.parts, permuted)) return view.read(first, out);
  const std::uint64_t width = dtype_width(view.dtype);
  return for_each_unit(kBandBytes, first * width, out,
                       [&](std::uint64_t band, std::uint64_t skip, auto part) -> Status {
                         const auto held = CKPT_TRY(bands_.get({&view, band}, [&] {
                           std::vector<std::byte> bytes(std::min(kBandBytes, view.bytes() - band * kBandBytes));
                           return view.read(band * kBandBytes / width, bytes).map([&] { return std::move(bytes); });
                         }));
                         std::copy_n(held->data() + skip, part.size(), part.data());
                         return {};
                       });
}

}  // namespace ckpt
