// Equal shares of a checkpoint's pieces, by which ranks divide its verifying, and the trainer its moments. They follow
// from the plan and the number of ranks, and are never stored.
#pragma once

#include <vector>

#include "format/file/source.h"
#include "format/run/schedule.h"

namespace ckpt {

struct OwnedPiece : Piece {
  unsigned owner;
};

// Every piece, in order. The trainable weights are cut into runs of nearly equal size, one for each rank in order; so
// are the first moments, the second moments, and all the rest. A piece of f32 weights thus has its moments' owner.
[[nodiscard]] std::vector<OwnedPiece> share_pieces(const Plan& plan, const Layout& layout, unsigned ranks);

// This rank's pieces. One past the last counts as the leader's.
[[nodiscard]] PieceFilter own_pieces(const Catalog& catalog, const Ranks& ranks);

// What a rank holds of a State in which it has all weights, but only its own pieces of the moments.
[[nodiscard]] std::vector<Held> own_boxes(const Catalog& catalog, const Ranks& ranks);

// Collective: every rank's State gets these pieces from their owners. They must be in order.
[[nodiscard]] Status spread_pieces(Ranks& ranks, const State& state, std::span<const OwnedPiece> pieces);

}  // namespace ckpt
