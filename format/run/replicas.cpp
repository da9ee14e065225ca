#include "format/run/replicas.h"

#include <fmt/ranges.h>

#include <algorithm>

namespace ckpt {
namespace {

struct Testimony {
  std::size_t field, number, rank;
  Digest digest;
};

std::string ranks_text(std::vector<unsigned> ranks) {
  constexpr std::size_t kMostShown = 8;
  std::ranges::sort(ranks);
  const std::span shown = std::span(ranks).first(std::min(ranks.size(), kMostShown));
  return fmt::format("{} {}{}", ranks.size() == 1 ? "rank" : "ranks", fmt::join(shown, ", "),
                     ranks.size() > kMostShown ? say(" and {} more", ranks.size() - kMostShown) : "");
}

Failure drifted(const Catalog& catalog, std::size_t field, const std::map<Digest, std::vector<unsigned>>& camps) {
  std::vector<std::vector<unsigned>> sorted;
  sorted.reserve(camps.size());
  for (const auto& [digest, ranks] : camps) sorted.push_back(ranks);
  std::ranges::sort(sorted, {},
                    [](const auto& ranks) { return std::pair(-std::ssize(ranks), std::ranges::min(ranks)); });
  std::vector<unsigned> others;
  for (const std::vector<unsigned>& ranks : std::span(sorted).subspan(1)) {
    others.insert(others.end(), ranks.begin(), ranks.end());
  }
  Error error = catalog.about_field(
      field, fail(Code::ReplicaMismatch,
                  "{} on {} differs from its replica on {}. The hardware has changed it, the program does not "
                  "keep its replicas alike, or two stages of a pipeline use this name.",
                  catalog.field_title(field), ranks_text(others), ranks_text(sorted.front())));
  error.rank = std::ranges::min(others);
  return Failure(std::move(error));
}

Status weigh_testimonies(const Catalog& catalog, std::string_view rest) {
  std::map<std::pair<std::size_t, std::size_t>, std::map<Digest, std::vector<unsigned>>> boxes;
  while (!rest.empty()) {
    const auto one = unpack<Testimony>(rest);
    boxes[{one.field, one.number}][one.digest].push_back(one.rank);
  }
  for (const auto& [box, camps] : boxes) {
    if (camps.size() > 1) return drifted(catalog, box.first, camps);
  }
  return {};
}

}  // namespace

Status compare_replicas(Ranks& ranks, const Shard& shard, const Work& work) {
  const Schedule& schedule = *shard.schedule();
  const std::size_t first = shard.first_digest(0);
  std::vector<Digest> digests(shard.parts() - first);
  CKPT_TRY(agree(ranks, parallel_for(digests.size(), work, [&](std::uint64_t index, unsigned) {
                   return shard.read(first + index, digests[index]);
                 })));
  std::map<unsigned, std::string> letters;
  for (std::size_t index = 0; index < schedule.replicas.size(); ++index) {
    const std::span<const Digest> own(digests.data() + (shard.first_digest(index) - first),
                                      shard.first_digest(index + 1) - shard.first_digest(index));
    const std::size_t field = schedule.boxes[schedule.replicas[index].box].field;
    pack(letters[planner_of(field, ranks)],
         Testimony{field, schedule.replicas[index].number, ranks.rank(), digest_of(std::as_bytes(own))});
  }
  const std::string heard = CKPT_TRY(all_to_all(ranks, letters));
  return agree(ranks, weigh_testimonies(shard.catalog(), heard));
}

}  // namespace ckpt
