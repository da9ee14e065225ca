#include <ctime>
#include <set>

#include "format/layout/checked.h"
#include "format/run/shard.h"
#include "tools/bench/bench.h"
#include "tools/bench/simulated_ranks.h"

namespace ckpt {
namespace {

double thread_seconds() {
  timespec now{};
  clock_gettime(CLOCK_THREAD_CPUTIME_ID, &now);
  return static_cast<double>(now.tv_sec) + static_cast<double>(now.tv_nsec) / 1e9;
}

Result<PlanReport> plan_as(SimulatedRanks& ranks, const std::shared_ptr<const Catalog>& catalog) {
  const std::uint64_t rows = units_in(PlanReport::kRows, ranks.size());
  const std::uint64_t first = std::min(rows * ranks.rank(), PlanReport::kRows);
  std::vector<Held> boxes;
  for (std::size_t field = 0; field < catalog->layout().fields().size(); ++field) {
    boxes.push_back({{field, {first, 0}, {std::min(rows, PlanReport::kRows - first), PlanReport::kColumns}}});
  }
  PlanReport report{};
  Sharding sharding;
  const double began = thread_seconds();
  const Shard shard = CKPT_TRY(sharding.shard(ranks, catalog, boxes, {}));
  report.cpu_s = thread_seconds() - began;
  report.plan_messages = ranks.messages();
  report.plan_bytes = ranks.bytes();
  CKPT_TRY(sharding.shard(ranks, catalog, boxes, {}));
  report.again_cpu_s = thread_seconds() - began - report.cpu_s;

  std::set<std::pair<std::uint64_t, unsigned>> sends;
  for (const Schedule::Part& part : shard.schedule()->given) {
    if (part.owner == part.sender) continue;
    sends.emplace(part.round, part.owner);
    report.sent_bytes += part.range.count * sizeof(float);
  }
  for (const Schedule::Part& part : shard.schedule()->incoming)
    report.written_bytes += part.range.count * sizeof(float);
  report.rounds = shard.schedule()->rounds;
  report.save_messages = sends.size();
  return report;
}

}  // namespace

Result<PlanReport> bench_plan(unsigned ranks) {
  Manifest manifest;
  for (std::size_t index = 0; index < PlanReport::kWeights; ++index) {
    manifest.plan.push_back(
        {say("w{}", index), Role::trainable, DType::f32, {PlanReport::kRows, PlanReport::kColumns}});
  }
  const std::shared_ptr<const Catalog> catalog = CKPT_TRY(Catalog::make(std::move(manifest)));
  std::vector<Result<PlanReport>> reports(ranks);
  SimulatedRanks::run(ranks, [&](SimulatedRanks& mine) { reports[mine.rank()] = plan_as(mine, catalog); });
  PlanReport most{.file_bytes = catalog->layout().extent(), .least_written_bytes = UINT64_MAX};
  for (const Result<PlanReport>& outcome : reports) {
    const PlanReport one = CKPT_TRY(outcome);
    const auto raise = [&](auto... members) { ((most.*members = std::max(most.*members, one.*members)), ...); };
    raise(&PlanReport::cpu_s, &PlanReport::again_cpu_s, &PlanReport::plan_messages, &PlanReport::plan_bytes,
          &PlanReport::rounds, &PlanReport::save_messages, &PlanReport::sent_bytes, &PlanReport::written_bytes);
    most.least_written_bytes = std::min(most.least_written_bytes, one.written_bytes);
  }
  return most;
}

}  // namespace ckpt
