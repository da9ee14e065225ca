#include "format/run/schedule.h"

#include <algorithm>
#include <map>
#include <numeric>
#include <tuple>
#include <unordered_map>

#include "format/layout/checked.h"

namespace ckpt {
namespace {

constexpr std::uint64_t kTurnPieces = 4;  // which one of several equal holders writes in a row, as one write

using Letters = std::map<unsigned, std::string>;
enum class Notice : std::uint8_t { part, replica };

void pack_box(std::string& message, const Box& box) {
  pack(message, box.field);
  pack(message, box.size.size());
  for (const Shape* axes : {&box.origin, &box.size}) {
    for (const std::uint64_t number : *axes) pack(message, number);
  }
}

Box unpack_box(std::string_view& message) {
  Box box{unpack<std::size_t>(message)};
  const auto count = unpack<std::size_t>(message);
  for (Shape* axes : {&box.origin, &box.size}) {
    while (axes->size() < count) axes->push_back(unpack<std::uint64_t>(message));
  }
  return box;
}

struct Holder {
  unsigned rank;
  std::size_t box;
};

// A box with all that have it, by rank.
struct Holding {
  Box box;
  std::vector<Holder> holders;
  Replicas replicas = Replicas::trusted;
};

std::map<std::size_t, std::vector<Holding>> holdings_by_field(std::string_view rest) {
  std::map<std::tuple<std::size_t, Shape, Shape>, Holding> distinct;
  while (!rest.empty()) {
    const Box box = unpack_box(rest);
    Holding& holding = distinct.try_emplace({box.field, box.origin, box.size}, Holding{box}).first->second;
    const auto rank = unpack<unsigned>(rest);
    holding.holders.push_back({rank, unpack<std::size_t>(rest)});
    holding.replicas = std::max(holding.replicas, unpack<Replicas>(rest));
  }
  std::map<std::size_t, std::vector<Holding>> fields;
  for (auto& [key, holding] : distinct) {
    std::ranges::stable_sort(holding.holders, {}, &Holder::rank);
    if (holding.replicas == Replicas::first) holding.holders.resize(1);
    fields[holding.box.field].push_back(std::move(holding));
  }
  return fields;
}

Status check_covered(const Catalog& catalog, std::size_t field, const std::vector<Holding>& holdings) {
  const auto is_flat = [](const Holding& holding) { return holding.box.size.size() == 1; };
  const auto flat = static_cast<std::size_t>(std::ranges::count_if(holdings, is_flat));
  if (flat != 0 && flat != holdings.size()) {
    return Failure(catalog.about_field(
        field,
        fail(Code::ShapeMismatch, "some shards of {} are flattened, and some not.", catalog.field_title(field))));
  }
  std::vector<const Box*> boxes(holdings.size());
  std::ranges::transform(holdings, boxes.begin(), [](const Holding& holding) { return &holding.box; });
  const std::optional<Shape> hole =
      find_hole(flat != 0 ? Shape{catalog.field(field).elements} : catalog.storage_of(field).shape, std::move(boxes));
  if (!hole) return {};
  return Failure(catalog.about_field(field, fail(Code::MissingShard, "no rank holds element {} of {}.",
                                                 shape_text(*hole), catalog.field_title(field))));
}

// Finds the owners of one field's pieces, and rounds for the parts that must travel, which it counts from 0.
class FieldPlanner {
 public:
  FieldPlanner(const Catalog& catalog, std::size_t field, const std::vector<Holding>& holdings,
               std::span<const Stripe> stripes, Letters& letters)
      : catalog_(catalog), field_(field), holdings_(holdings), stripes_(stripes), letters_(letters) {}

  // Returns how much of the rounds the field takes up, in bytes.
  std::uint64_t plan() {
    const std::uint64_t first_piece = catalog_.first_piece(field_);
    std::vector<std::vector<Cut>> pieces(catalog_.first_piece(field_ + 1) - first_piece);
    for (std::size_t number = 0; number < holdings_.size(); ++number) {
      const Placement placement(catalog_, holdings_[number].box);
      for (std::uint64_t first = 0; first < placement.elements();) {
        const auto [piece, range] = placement.in_piece(first);
        pieces[piece.index - first_piece].push_back({&holdings_[number], range});
        first += range.count;
      }
      tell_replicas(number);
    }
    for (std::size_t index = 0; index < pieces.size(); ++index) plan_piece(first_piece + index, pieces[index]);
    return length_;
  }

 private:
  struct Cut {
    const Holding* holding;
    BoxRange range;
  };
  struct Load {
    std::uint64_t round = 0, bytes = 0;
  };

  void tell_replicas(std::size_t number) {
    const Holding& holding = holdings_[number];
    if (holding.replicas != Replicas::compared || holding.holders.size() == 1) return;
    for (const Holder& holder : holding.holders) {
      pack(letters_[holder.rank], Notice::replica);
      pack(letters_[holder.rank], Schedule::Replica{holder.box, number});
    }
  }

  // Those who hold nearly the most take turns too, or else a rank with one column more would write all. Replicas
  // cut their box into equal runs.
  [[nodiscard]] std::pair<const Holding*, std::size_t> choose_owner(std::uint64_t piece, std::vector<Cut> cuts) const {
    const std::uint64_t most = std::ranges::max(cuts, {}, [](const Cut& cut) { return cut.range.count; }).range.count;
    std::erase_if(cuts, [most](const Cut& cut) { return cut.range.count < most - most / 8; });
    const std::uint64_t turn = (piece - catalog_.first_piece(field_)) / kTurnPieces + scattered(field_);
    const Cut& cut = cuts[turn % cuts.size()];
    const std::size_t replicas = cut.holding->holders.size();
    const std::uint64_t each = units_in(Size::product(cut.holding->box.size).saturated(), replicas);
    return {cut.holding, ((cut.range.first + cut.range.count / 2) / each + scattered(field_)) % replicas};
  }

  void plan_piece(std::uint64_t piece, const std::vector<Cut>& cuts) {
    const auto [chosen, replica] = choose_owner(piece, cuts);
    const unsigned owner = stripes_.empty() ? chosen->holders[replica].rank : stripe_of(stripes_, piece).owner;
    std::vector<Schedule::Part> parts;
    std::map<unsigned, std::uint64_t> traffic;
    for (const auto& [holding, range] : cuts) {
      // The holders at one place in their lists are usually one replica of the model, and so near each other.
      auto sender = std::ranges::lower_bound(holding->holders, owner, {}, &Holder::rank);
      if (sender == holding->holders.end() || sender->rank != owner) {
        sender = holding->holders.begin() + static_cast<std::ptrdiff_t>(replica % holding->holders.size());
      }
      parts.push_back({piece, sender->rank, owner, sender->box, range, 0, holding->replicas == Replicas::compared});
      if (sender->rank == owner) continue;
      for (const unsigned rank : {owner, sender->rank}) {
        traffic[rank] += range.count * dtype_width(catalog_.field(field_).dtype);
      }
    }
    const std::uint64_t round = stripes_.empty() ? first_round_with_room(traffic) : stripe_of(stripes_, piece).round;
    for (std::size_t index = 0; index < parts.size(); ++index) {
      parts[index].round = round;
      tell(parts[index].sender, parts[index], cuts[index].holding->box);
      if (parts[index].sender != owner) tell(owner, parts[index], cuts[index].holding->box);
    }
  }

  std::uint64_t first_round_with_room(const std::map<unsigned, std::uint64_t>& traffic) {
    std::uint64_t round = 0;
    for (const auto& [rank, bytes] : traffic) {
      const Load& load = loads_[rank];
      round = std::max(round, load.round + (load.bytes != 0 && load.bytes + bytes > kRoundBytes ? 1 : 0));
    }
    for (const auto& [rank, bytes] : traffic) {
      Load& load = loads_[rank];
      load = {round, (load.round == round ? load.bytes : 0) + bytes};
      length_ = std::max(length_, round * kRoundBytes + load.bytes);
    }
    return round;
  }

  void tell(unsigned rank, const Schedule::Part& part, const Box& box) {
    std::string& letter = letters_[rank];
    pack(letter, Notice::part);
    pack(letter, part);
    pack_box(letter, box);
  }

  const Catalog& catalog_;
  std::size_t field_;
  const std::vector<Holding>& holdings_;
  std::span<const Stripe> stripes_;
  Letters& letters_;
  std::unordered_map<unsigned, Load> loads_;
  std::uint64_t length_ = 0;
};

Result<Letters> letters_to_planners(const Ranks& ranks, const Catalog& catalog, const std::vector<Held>& boxes) {
  Letters letters;
  for (std::size_t index = 0; index < boxes.size(); ++index) {
    const Held& box = boxes[index];
    if (Size::product(box.size).saturated() == 0) continue;
    CKPT_TRY(check_box(catalog, box));
    std::string& letter = letters[planner_of(box.field, ranks)];
    pack_box(letter, box);
    pack(letter, ranks.rank());
    pack(letter, index);
    pack(letter, box.replicas);
  }
  return letters;
}

Result<Letters> plan_fields(const Ranks& ranks, const Catalog& catalog, std::string_view heard,
                            std::span<const Stripe> stripes, std::span<double> lengths) {
  std::map<std::size_t, std::vector<Holding>> holdings = holdings_by_field(heard);
  Letters letters;
  for (std::size_t field = ranks.rank(); field < lengths.size(); field += ranks.size()) {
    CKPT_TRY(check_covered(catalog, field, holdings[field]));
    lengths[field] = static_cast<double>(FieldPlanner(catalog, field, holdings[field], stripes, letters).plan());
  }
  return letters;
}

// `starts` has where each field's rounds start, in bytes. So small fields share a round.
void take_notices(Schedule& schedule, unsigned me, std::string_view rest, std::span<const double> starts) {
  while (!rest.empty()) {
    if (unpack<Notice>(rest) == Notice::replica) {
      schedule.replicas.push_back(unpack<Schedule::Replica>(rest));
      continue;
    }
    auto part = unpack<Schedule::Part>(rest);
    Box box = unpack_box(rest);
    part.round += static_cast<std::uint64_t>(starts[box.field]) / kRoundBytes;
    if (part.sender == me) schedule.given.push_back(part);
    if (part.owner == me) schedule.incoming.push_back({part, std::move(box)});
  }
  const auto order = [](const Schedule::Part& part) { return std::tuple(part.piece, part.sender, part.box); };
  std::ranges::sort(schedule.given, {}, order);
  std::ranges::sort(schedule.incoming, {}, order);
  std::ranges::sort(schedule.replicas, {}, &Schedule::Replica::box);
}

}  // namespace

Result<Schedule> make_schedule(Ranks& ranks, const Catalog& catalog, std::vector<Held> boxes,
                               std::uint64_t stripe_bytes) {
  const Letters described = CKPT_TRY(agree(ranks, letters_to_planners(ranks, catalog, boxes)));
  std::vector<Stripe> stripes;
  if (stripe_bytes != 0) {
    std::vector<const Box*> filled;
    for (const Held& box : boxes) {
      if (Size::product(box.size).saturated() != 0) filled.push_back(&box);
    }
    stripes = CKPT_TRY(plan_stripes(ranks, catalog, filled, stripe_bytes));
  }
  const std::string heard = CKPT_TRY(all_to_all(ranks, described));
  std::vector<double> lengths(catalog.layout().fields().size());
  Result<Letters> planned = plan_fields(ranks, catalog, heard, stripes, lengths);
  if (!planned) planned.error().rank = 0;  // it is no fault of the planner's
  const Letters notices = CKPT_TRY(agree(ranks, std::move(planned)));
  CKPT_TRY(all_reduce(ranks, lengths));
  std::vector<double> starts(lengths.size() + 1);
  std::partial_sum(lengths.begin(), lengths.end(), starts.begin() + 1);

  Schedule schedule{.boxes = std::move(boxes), .stripes = std::move(stripes)};
  take_notices(schedule, ranks.rank(), CKPT_TRY(all_to_all(ranks, notices)), starts);
  schedule.rounds = units_in(static_cast<std::uint64_t>(starts.back()), kRoundBytes);
  for (const Stripe& stripe : schedule.stripes) schedule.rounds = std::max(schedule.rounds, stripe.round + 1);
  for (const Schedule::Incoming& part : schedule.incoming) {
    schedule.most_bytes += part.range.count * dtype_width(catalog.field(part.shape.field).dtype);
  }
  CKPT_TRY(all_reduce_max(ranks, {&schedule.most_bytes, 1}));
  return schedule;
}

}  // namespace ckpt
