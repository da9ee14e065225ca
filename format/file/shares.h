// Which rank answers for each piece of a checkpoint. It follows from the plan and the number of ranks, and is never
// stored.
#pragma once

#include <vector>

#include "format/file/source.h"
#include "format/ranks.h"

namespace ckpt {

struct OwnedPiece : Piece {
  unsigned owner;
};

// Every piece, in order. The trainable weights are cut into runs of nearly equal size, one for each rank in order; so
// are the first moments, the second moments, and all the rest. A piece of f32 weights thus has its moments' owner.
[[nodiscard]] std::vector<OwnedPiece> share_pieces(const Plan& plan, const Layout& layout, unsigned ranks);

// The source as one rank reads it: reading another's piece succeeds at once, and leaves the memory alone.
class OwnShare final : public Source {
 public:
  OwnShare(const Source& whole, const Ranks& ranks);

  [[nodiscard]] bool owns(std::uint64_t piece) const { return pieces_[piece].owner == rank_; }
  [[nodiscard]] const std::vector<OwnedPiece>& pieces() const { return pieces_; }

  [[nodiscard]] std::string_view format() const override { return whole_.format(); }
  [[nodiscard]] Status read(const Piece& piece, std::span<std::byte> out) const override;
  [[nodiscard]] Status check_index() const override { return whole_.check_index(); }
  [[nodiscard]] std::vector<Error> check_rest(const Work& work) const override;

 private:
  const Source& whole_;
  unsigned rank_;
  std::vector<OwnedPiece> pieces_;
};

// Collective: every rank's State gets these pieces from their owners. They must be in order.
void spread_pieces(Ranks& ranks, const State& state, std::span<const OwnedPiece> pieces);

}  // namespace ckpt
