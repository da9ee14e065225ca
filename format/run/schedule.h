// Who writes each piece of a sharded checkpoint, and who sends what to whom. It is never stored.
//
// No rank sees all boxes. Each field has one rank as its planner, which hears of that field's boxes, and tells each
// holder of its own part in it.
#pragma once

#include <vector>

#include "format/run/stripes.h"

namespace ckpt {

// What a save makes of several ranks that have the very same box.
enum class Replicas : std::uint8_t {
  trusted,   // they share its writing
  compared,  // the same, and if they differ the save fails
  first,     // they may differ, and the lowest rank's is saved
};

// A box that this rank has in its memory.
struct Held : Box {
  Replicas replicas = Replicas::compared;
  bool operator==(const Held&) const = default;
};

// What a rank sends and receives in one round is less than twice this, unless boxes overlap. For an upload it is a
// stripe.
inline constexpr std::uint64_t kRoundBytes = 8 << 20;

// One rank's part in a save.
struct Schedule {
  // What one box has of one piece.
  struct Part {
    std::uint64_t piece;
    unsigned sender, owner;
    std::size_t box;  // among the sender's
    BoxRange range;
    std::uint64_t round;  // in which it travels, if it does
    bool compared;
  };
  // A part of a piece that this rank owns.
  struct Incoming : Part {
    Box shape;
  };
  // A box of this rank's that other ranks have too.
  struct Replica {
    std::size_t box;
    std::size_t number;  // among the different boxes of its field
  };

  std::vector<Held> boxes;
  std::vector<Part> given;         // what this rank reads from its memory, by piece and box
  std::vector<Incoming> incoming;  // by piece, sender and box
  std::vector<Replica> replicas;
  std::vector<Stripe> stripes;   // for an upload; then every piece has its round
  std::uint64_t rounds = 0;      // of all ranks
  std::uint64_t most_bytes = 0;  // that any one rank writes
};

// Layers repeat, and so do the numbers of their fields and blocks. A remainder of these would favour a few ranks.
[[nodiscard]] inline std::uint64_t scattered(std::uint64_t number) { return number * 0x9e37'79b9'7f4a'7c15 >> 32; }

[[nodiscard]] inline unsigned planner_of(std::size_t field, const Ranks& ranks) { return field % ranks.size(); }

// Collective. A piece's owner holds most of it, or nearly so; replicas share the writing. Every element must be in some
// box: a hole is MissingShard. With `stripe_bytes` it is for an upload, whose parts have at least that size.
[[nodiscard]] Result<Schedule> make_schedule(Ranks& ranks, const Catalog& catalog, std::vector<Held> boxes,
                                             std::uint64_t stripe_bytes);

}  // namespace ckpt
