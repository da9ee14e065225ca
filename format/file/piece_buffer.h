#pragma once

#include <array>
#include <cstddef>
#include <span>
#include <vector>

#include "format/layout/checked.h"

namespace ckpt {

// Memory to read pieces into, aligned as fields are. A large block from malloc starts 16 bytes into a page, and on AMD
// Zen the kernel copies to there from the start of a page at a quarter of its speed.
class PieceBuffer {
 public:
  // What it held before is lost.
  [[nodiscard]] std::span<std::byte> take(std::size_t bytes) {
    if (bytes > lines_.size() * sizeof(Line)) lines_.resize(units_in(bytes, sizeof(Line)));
    return std::as_writable_bytes(std::span(lines_)).first(bytes);
  }

 private:
  struct alignas(64) Line {
    std::array<std::byte, 64> bytes;
  };
  std::vector<Line> lines_;
};

}  // namespace ckpt
