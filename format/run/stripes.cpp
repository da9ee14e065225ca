#include "format/run/stripes.h"

#include <algorithm>

#include "format/io/upload.h"
#include "format/run/schedule.h"

namespace ckpt {

const Stripe& stripe_of(std::span<const Stripe> stripes, std::uint64_t piece) {
  return *std::prev(std::ranges::upper_bound(stripes, piece, {}, &Stripe::first_piece));
}

Result<std::vector<Stripe>> plan_stripes(Ranks& ranks, const Catalog& catalog, std::span<const Box* const> boxes,
                                         std::uint64_t least_bytes) {
  const std::uint64_t bytes = part_bytes_for(catalog.layout().extent(), least_bytes);
  std::vector<Stripe> stripes{{}};
  for (std::uint64_t piece = 1; piece < catalog.piece_count(); ++piece) {
    if (catalog.start_of(piece) - catalog.start_of(stripes.back().first_piece) >= bytes) stripes.push_back({piece});
  }
  std::vector<std::uint64_t> held(stripes.size());
  for (const Box* box : boxes) {
    const Placement placement(catalog, *box);
    for (std::uint64_t first = 0; first < placement.elements();) {
      const auto [piece, range] = placement.in_piece(first);
      held[&stripe_of(stripes, piece.index) - stripes.data()] += range.count * placement.width();
      first += range.count;
    }
  }
  // Those who hold enough take turns. If the one whose turn it is does not, the lot decides. A bid ends with its rank.
  std::vector<std::uint64_t> bids = held;
  CKPT_TRY(all_reduce_max(ranks, bids));
  for (std::uint64_t index = 0; index < stripes.size(); ++index) {
    const std::uint64_t lot =
        index % ranks.size() == ranks.rank() ? 0xffff'ffff : scattered(scattered(index + 1) * (ranks.rank() + 1));
    bids[index] = 2 * held[index] >= bids[index] ? lot << 32 | ranks.rank() : 0;
  }
  CKPT_TRY(all_reduce_max(ranks, bids));
  bids.front() = bids.back() = 0;
  std::map<unsigned, std::uint64_t> counts;
  for (std::size_t index = 0; index < stripes.size(); ++index) {
    stripes[index].owner = static_cast<std::uint32_t>(bids[index]);
    stripes[index].round = counts[stripes[index].owner]++;
  }
  return stripes;
}

}  // namespace ckpt
