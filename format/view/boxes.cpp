#include "format/view/boxes.h"

#include <algorithm>
#include <cstring>

#include "format/file/piece_buffer.h"
#include "format/layout/checked.h"

namespace ckpt {
namespace {

Shape shape_around(const Catalog& catalog, const Box& box) {
  return box.size.size() == 1 ? Shape{catalog.field(box.field).elements} : catalog.storage_of(box.field).shape;
}

// Cuts the axis wherever a box begins or ends, and asks the same of the boxes that span each slab.
bool has_hole(const Shape& shape, std::vector<const Box*> boxes, std::size_t axis, Shape& hole) {
  if (boxes.empty() || axis == shape.size()) return boxes.empty();
  const auto end_of = [axis](const Box* box) { return box->origin[axis] + box->size[axis]; };
  std::ranges::sort(boxes, {}, [axis](const Box* box) { return box->origin[axis]; });
  std::vector<const Box*> spanning;
  auto next = boxes.begin();
  for (std::uint64_t at = 0; at < shape[axis];) {
    for (; next != boxes.end() && (*next)->origin[axis] <= at; ++next) spanning.push_back(*next);
    std::erase_if(spanning, [&](const Box* box) { return end_of(box) <= at; });
    std::fill(hole.begin() + static_cast<std::ptrdiff_t>(axis), hole.end(), 0);
    hole[axis] = at;
    if (has_hole(shape, spanning, axis + 1, hole)) return true;
    at = end_of(std::ranges::min(spanning, {}, end_of));  // a box that begins sooner can only add to these
  }
  return false;
}

}  // namespace

Box whole_box(const Catalog& catalog, std::size_t field) { return {field, {0}, {catalog.field(field).elements}}; }

Status check_box(const Catalog& catalog, const Box& box) {
  const Shape shape = shape_around(catalog, box);
  bool inside = box.origin.size() == shape.size() && box.size.size() == shape.size();
  for (std::size_t axis = 0; inside && axis < shape.size(); ++axis) {
    inside = (Size(box.origin[axis]) + box.size[axis]).at_most(shape[axis]);
  }
  if (inside) return {};
  return Failure(catalog.about_field(
      box.field,
      fail(Code::ShapeMismatch, "a shard of {} at {} does not lie within {}, which is {}.", shape_text(box.size),
           shape_text(box.origin), catalog.field_title(box.field), shape_text(shape))));
}

Placement::Placement(const Catalog& catalog, const Box& box)
    : catalog_(&catalog),
      field_(box.field),
      width_(dtype_width(catalog.field(box.field).dtype)),
      elements_(Size::product(box.size).saturated()),
      whole_(shape_around(catalog, box)),
      origin_(box.origin),
      size_(box.size) {
  if (whole_.empty()) {
    whole_ = size_ = {1};
    origin_ = {0};
  }
  while (whole_.size() > 1 && size_.back() == whole_.back()) {
    const std::uint64_t inner = whole_.back();
    for (Shape* axes : {&whole_, &origin_, &size_}) {
      axes->pop_back();
      axes->back() *= inner;
    }
  }
}

std::uint64_t Placement::place_of(std::uint64_t element) const {
  std::uint64_t place = 0;
  for (std::uint64_t axis = whole_.size(), stride = 1; axis-- > 0; stride *= whole_[axis]) {
    place += (origin_[axis] + element % size_[axis]) * stride;
    element /= size_[axis];
  }
  return place;
}

std::uint64_t Placement::count_before(std::uint64_t place) const {
  std::uint64_t count = 0;
  std::uint64_t inner = 1;  // the box's elements in one index of the axis
  for (std::size_t axis = whole_.size(); axis-- > 0; inner *= size_[axis]) {
    const std::uint64_t index = axis == 0 ? place : place % whole_[axis];
    place /= whole_[axis];
    const std::uint64_t end = origin_[axis] + size_[axis];
    const bool inside = index >= origin_[axis] && index < end;
    count = (std::clamp(index, origin_[axis], end) - origin_[axis]) * inner + (inside ? count : 0);
  }
  return count;
}

std::pair<Piece, BoxRange> Placement::in_piece(std::uint64_t first) const {
  const Piece piece = catalog_->piece(catalog_->first_piece(field_) + place_of(first) * width_ / kPieceBytes);
  return {piece, {first, count_before((piece.start + piece.bytes) / width_) - first}};
}

std::optional<std::size_t> Placement::dense_start(const Piece& piece, BoxRange range) const {
  const std::uint64_t start = place_of(range.first);
  if (place_of(range.first + range.count - 1) != start + range.count - 1) return std::nullopt;
  return start * width_ - piece.start;
}

std::optional<Shape> find_hole(const Shape& shape, std::vector<const Box*> boxes) {
  Shape hole(shape.size());
  if (Size::product(shape).saturated() == 0 || !has_hole(shape, std::move(boxes), 0, hole)) return std::nullopt;
  return hole;
}

Status read_boxes(const Source& source, std::span<const BoxTarget> targets, const Work& work) {
  struct Wanted {
    Piece piece;
    BoxRange range;
    std::size_t target;
  };
  const Catalog& catalog = source.catalog();
  std::vector<Placement> placements;
  std::vector<Wanted> wanted;
  for (const BoxTarget& target : targets) {
    CKPT_TRY(check_box(catalog, target.box));
    const Placement& placement = placements.emplace_back(catalog, target.box);
    const Size end = Size(target.first) + target.out.size() / placement.width();
    if (!end.at_most(placement.elements()) || target.out.size() % placement.width() != 0) {
      return Failure(catalog.about_field(target.box.field,
                                         fail(Code::PlanMismatch, "{} does not have the {} bytes of its buffer.",
                                              catalog.field_title(target.box.field), with_commas(target.out.size()))));
    }
    for (std::uint64_t first = target.first; first < end.saturated(); first += wanted.back().range.count) {
      const auto [piece, range] = placement.in_piece(first);
      wanted.push_back({piece, {first, std::min(range.count, end.saturated() - first)}, placements.size() - 1});
    }
  }
  std::ranges::sort(wanted, {}, [](const Wanted& one) { return one.piece.index; });  // in the order of the file
  const Work reading = for_reading(source, work);
  std::vector<PieceBuffer> buffers(std::max(reading.threads, 1U));
  return parallel_for(wanted.size(), reading, [&](std::uint64_t index, unsigned worker) -> Status {
    const Wanted& one = wanted[index];
    const Placement& placement = placements[one.target];
    const std::span<std::byte> out = targets[one.target].out.subspan(
        (one.range.first - targets[one.target].first) * placement.width(), one.range.count * placement.width());
    if (out.size() == one.piece.bytes) return source.read(one.piece, out);
    const std::span<std::byte> whole = buffers[worker].take(one.piece.bytes);
    CKPT_TRY(source.read(one.piece, whole));
    placement.for_each_run(one.piece, one.range, [&](std::size_t in_piece, std::size_t in_range, std::size_t bytes) {
      std::memcpy(out.data() + in_range, whole.data() + in_piece, bytes);
    });
    return {};
  });
}

Status verify_boxes(const Source& source, std::span<const Box> boxes, const Work& work) {
  const Catalog& catalog = source.catalog();
  std::vector<bool> wanted(catalog.piece_count());
  for (const Box& box : boxes) {
    CKPT_TRY(check_box(catalog, box));
    const Placement placement(catalog, box);
    for (std::uint64_t first = 0; first < placement.elements();) {
      const auto [piece, range] = placement.in_piece(first);
      wanted[piece.index] = true;
      first += range.count;
    }
  }
  return for_each_piece(catalog, 0, catalog.piece_count(), for_reading(source, work),
                        [&](const Piece& piece, std::span<std::byte> buffer) {
                          return wanted[piece.index] ? source.read(piece, buffer) : Status();
                        });
}

}  // namespace ckpt
