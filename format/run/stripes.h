// How ranks divide an upload. A store wants parts of many pieces, each from one sender: a stripe is the pieces of one.
#pragma once

#include "format/run/ranks.h"
#include "format/view/boxes.h"

namespace ckpt {

struct Stripe {
  std::uint64_t first_piece;
  unsigned owner;
  std::uint64_t round;  // how many its owner has before it
};

// Collective. All but the last have at least `least_bytes`. An owner holds at least half as much of its stripe as any
// other rank does; but the first and the last are the leader's, since the manifest and the digests go with them.
[[nodiscard]] Result<std::vector<Stripe>> plan_stripes(Ranks& ranks, const Catalog& catalog,
                                                       std::span<const Box* const> boxes, std::uint64_t least_bytes);

[[nodiscard]] const Stripe& stripe_of(std::span<const Stripe> stripes, std::uint64_t piece);

}  // namespace ckpt
