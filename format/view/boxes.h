// Blocks of a tensor, as the ranks of a sharded job hold them, and where their elements lie in its pieces.
#pragma once

#include <optional>
#include <span>
#include <vector>

#include "format/file/source.h"

namespace ckpt {

// A block of a field's elements, which lie row-major in its holder's memory. A box with one axis is of the flattened
// tensor, whatever its shape.
struct Box {
  std::size_t field = 0;
  Shape origin, size;
  bool operator==(const Box&) const = default;
};

[[nodiscard]] Box whole_box(const Catalog& catalog, std::size_t field);
// Fails with ShapeMismatch unless the box lies within its field.
[[nodiscard]] Status check_box(const Catalog& catalog, const Box& box);

// Some elements of a box, by their row-major numbers in the box.
struct BoxRange {
  std::uint64_t first = 0, count = 0;
};

// Where a box's elements lie in its field. They are in the same order in both, so those in any one piece are a
// BoxRange.
class Placement {
 public:
  // The box must have passed check_box(), and the catalog must outlive the placement.
  Placement(const Catalog& catalog, const Box& box);

  [[nodiscard]] std::uint64_t elements() const { return elements_; }
  [[nodiscard]] std::size_t width() const { return width_; }

  // The piece that holds an element of the box, and the range from that element to the box's last one in the piece.
  [[nodiscard]] std::pair<Piece, BoxRange> in_piece(std::uint64_t first) const;

  // Where the range starts in the piece, in bytes, if it has no gaps there.
  [[nodiscard]] std::optional<std::size_t> dense_start(const Piece& piece, BoxRange range) const;

  // Calls take(byte in the piece, byte in the range, bytes) for each stretch of a range that lies within the piece.
  template <class Take>
  void for_each_run(const Piece& piece, BoxRange range, const Take& take) const {
    for (std::uint64_t done = 0, count = 0; done < range.count; done += count) {
      count = std::min(range.count - done, size_.back() - (range.first + done) % size_.back());
      take(place_of(range.first + done) * width_ - piece.start, done * width_, count * width_);
    }
  }

 private:
  [[nodiscard]] std::uint64_t place_of(std::uint64_t element) const;
  [[nodiscard]] std::uint64_t count_before(std::uint64_t place) const;

  const Catalog* catalog_;
  std::size_t field_, width_;
  std::uint64_t elements_;
  Shape whole_, origin_, size_;  // with the inner axes that the box spans folded into one
};

// An element of a tensor that is in none of the boxes, which must lie within it and have its number of axes.
[[nodiscard]] std::optional<Shape> find_hole(const Shape& shape, std::vector<const Box*> boxes);

// Memory for the elements of a box from `first` on.
struct BoxTarget {
  Box box;
  std::uint64_t first = 0;
  std::span<std::byte> out;
};

// Reads just the pieces that the targets have elements of, on all threads. After a failure they hold anything.
[[nodiscard]] Status read_boxes(const Source& source, std::span<const BoxTarget> targets, const Work& work);
// Fails as that would, and keeps nothing.
[[nodiscard]] Status verify_boxes(const Source& source, std::span<const Box> boxes, const Work& work);

}  // namespace ckpt
