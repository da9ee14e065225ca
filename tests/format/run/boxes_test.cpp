// Boxes of any arrangement on simulated ranks, against the same tensors taken element by element.
#include "format/view/boxes.h"

#include <random>

#include "format/layout/checked.h"
#include "tests/format/run/run_fixture.h"
#include "tools/bench/simulated_ranks.h"

namespace ckpt::testing {
namespace {

using Boxes = std::vector<std::vector<Held>>;  // by rank

std::vector<std::byte> bytes_in(const Sample& sample, const Box& box) {
  const Field& field = sample.state.layout().fields()[box.field];
  const Shape& shape = sample.manifest.plan[field.storage].shape;
  const std::span<const std::byte> whole = sample.state.bytes(field.storage, field.kind);
  const std::size_t width = dtype_width(field.dtype);
  std::vector<std::byte> bytes;
  bytes.reserve(Size::product(box.size).saturated() * width);
  for (std::uint64_t element = 0; element < Size::product(box.size).saturated(); ++element) {
    std::uint64_t place = 0;
    for (std::uint64_t axis = shape.size(), rest = element, stride = 1; axis-- > 0; stride *= shape[axis]) {
      place += (box.origin[axis] + rest % box.size[axis]) * stride;
      rest /= box.size[axis];
    }
    const auto one = whole.subspan(place * width, width);
    bytes.insert(bytes.end(), one.begin(), one.end());
  }
  return bytes;
}

// Cuts the box in two again and again, anywhere. Some parts get replicas, and some are also held uncut.
void deal(const Box& box, int cuts, std::mt19937& random, Boxes& boxes) {
  const bool last = cuts == 0 || box.size.empty();
  for (int holders = last ? 1 + static_cast<int>(random() % 3 / 2) : static_cast<int>(random() % 12 / 11); holders > 0;
       --holders) {
    boxes[random() % boxes.size()].push_back({box});
  }
  if (last) return;
  const std::size_t axis = random() % box.size.size();
  Box lower = box;
  Box upper = box;
  lower.size[axis] = random() % (box.size[axis] + 1);
  upper.origin[axis] += lower.size[axis];
  upper.size[axis] -= lower.size[axis];
  for (const Box& half : {lower, upper}) deal(half, cuts - 1, random, boxes);
}

struct BoxFixture : RunFixture {
  struct Job {
    std::vector<Status> outcomes;
    std::uint64_t most_bytes_at_once = 0, leaders_bytes = 0;
  };
  std::mutex mutex;

  // The last byte of the box `flipped` of the last rank is wrong.
  Job save(const Sample& sample, const Boxes& boxes, std::optional<std::size_t> flipped = {}) {
    const std::shared_ptr<const Catalog> catalog = Catalog::make(sample.manifest).value();
    Job job{std::vector<Status>(boxes.size())};
    SimulatedRanks::run(boxes.size(), [&](SimulatedRanks& ranks) {
      std::vector<std::vector<std::byte>> memory;
      for (const Held& box : boxes[ranks.rank()]) memory.push_back(bytes_in(sample, box));
      if (flipped && ranks.rank() + 1 == ranks.size()) memory[*flipped].back() ^= std::byte{1};
      const auto read = [&](std::size_t box, std::uint64_t start, std::span<std::byte> out) {
        std::ranges::copy(std::span(memory[box]).subspan(start, out.size()), out.begin());
        return Status();
      };
      job.outcomes[ranks.rank()] =
          Sharding().shard(ranks, catalog, boxes[ranks.rank()], read).and_then([&](const Shard& shard) {
            return write_checkpoint(posix_file_system(), scratch / "sharded", shard, {}, {2}, {}, {}, ranks)
                .map([](const Written&) {});
          });
      const std::lock_guard lock(mutex);
      job.most_bytes_at_once = std::max(job.most_bytes_at_once, ranks.most_bytes_at_once());
      if (ranks.leads()) job.leaders_bytes = ranks.bytes();
    });
    return job;
  }

  void check_written(const Sample& sample, const Job& job) {
    for (const Status& one : job.outcomes) REQUIRE(outcome(one) == "ok");
    must(write_checkpoint(posix_file_system(), scratch / "alone", *sample.source(), {}, {}));
    CHECK((read_file(scratch / "sharded") == read_file(scratch / "alone")));
  }
};

TEST_CASE_FIXTURE(BoxFixture, "boxes of any arrangement give the file of one process, and are read back from it") {
  const Sample sample({.plan = {{"cube", Role::frozen, DType::f64, {23, 101, 67}},
                                {"matrix", Role::trainable, DType::bf16, {37, 211}},
                                {"scalar", Role::state, DType::i64, {}},
                                {"none", Role::state, DType::u8, {4, 0}},
                                {"vector", Role::state, DType::u8, {5003}}}},
                      1);
  for (unsigned seed = 0; seed < 12; ++seed) {
    std::mt19937 random(seed);
    Boxes boxes(1 + seed % 7);
    for (const Field& field : sample.state.layout().fields()) {
      const Shape& shape = sample.manifest.plan[field.storage].shape;
      const auto index = static_cast<std::size_t>(&field - sample.state.layout().fields().data());
      deal({index, Shape(shape.size()), shape}, static_cast<int>(random() % 5), random, boxes);
    }
    check_written(sample, save(sample, boxes));
    const std::unique_ptr<Reader> reader = must(Reader::open(fs, scratch / "sharded"));
    for (const Held& box : boxes.front()) {
      const std::vector<std::byte> expected = bytes_in(sample, box);
      const std::size_t width = dtype_width(reader->catalog().field(box.field).dtype);
      const std::uint64_t first = expected.size() / width / 3;
      std::vector<std::byte> read(expected.size() - first * width);
      must(read_boxes(*reader, std::vector<BoxTarget>{{box, first, read}}, {}));
      CHECK(std::ranges::equal(read, std::span(expected).subspan(first * width)));
    }
  }
}

TEST_CASE("a hole is found exactly where some element is in no box") {
  std::mt19937 random(1);
  int holes = 0;
  for (int round = 0; round < 2000; ++round) {
    const Shape shape{3, 4, 2};
    Boxes dealt(1);
    deal({0, {0, 0, 0}, shape}, 3, random, dealt);
    dealt[0].erase(dealt[0].begin() + static_cast<std::ptrdiff_t>(random() % dealt[0].size()));
    std::vector<const Box*> boxes;
    for (const Held& box : dealt[0]) boxes.push_back(&box);
    const auto is_held = [&](const Shape& at) {
      return std::ranges::any_of(boxes, [&](const Box* box) {
        return std::ranges::all_of(std::array{0, 1, 2},
                                   [&](int axis) { return at[axis] - box->origin[axis] < box->size[axis]; });
      });
    };
    bool covered = true;
    for (std::uint64_t element = 0; element < 24; ++element)
      covered &= is_held({element / 8, element / 2 % 4, element % 2});
    const std::optional<Shape> hole = find_hole(shape, boxes);
    REQUIRE(covered == !hole);
    if (hole) CHECK(!is_held(*hole));
    holes += hole ? 1 : 0;
  }
  CHECK(holes > 100);
}

TEST_CASE_FIXTURE(BoxFixture, "a hole, a box outside its tensor and replicas that differ are refused on every rank") {
  const Sample sample({.plan = {{"w", Role::frozen, DType::f32, {6, 4}}}}, 1);
  const Held top{{0, {0, 0}, {3, 4}}};
  const Held bottom{{0, {3, 0}, {3, 4}}};
  const Held whole{{0, {0, 0}, {6, 4}}};
  const auto refusal = [&](const Boxes& boxes, std::optional<std::size_t> flipped = {}) {
    const Job job = save(sample, boxes, flipped);
    for (const Status& one : job.outcomes) REQUIRE((!one && one.error().message == job.outcomes[0].error().message));
    CHECK(!std::filesystem::exists(scratch / "sharded"));
    const Error& error = job.outcomes[0].error();
    return say("{} {} {}", code_name(error.code), error.name, error.rank.value_or(9));
  };
  CHECK(refusal({{top}, {top}, {}}) == "MissingShard w 0");
  CHECK(refusal({{whole}, {Held{{0, {6, 4}, {0, 0}}}, Held{{0, {0, 2}, {2, 3}}}}}) == "ShapeMismatch w 1");
  CHECK(refusal({{top, bottom}, {bottom}, {top, bottom}}, 1) == "ReplicaMismatch w 2");
  CHECK(refusal({{whole}, {bottom}}, 0) == "ReplicaMismatch w 1");
}

TEST_CASE("the schedule is kept until some rank's boxes change") {
  const std::shared_ptr<const Catalog> catalog =
      Catalog::make({.plan = {{"w", Role::frozen, DType::f32, {6}}}}).value();
  std::array<std::vector<bool>, 3> kept;
  SimulatedRanks::run(3, [&](Ranks& ranks) {
    Sharding sharding;
    std::vector<Shard> shards;
    for (const std::uint64_t last : {2, 2, 3, 3}) {
      const std::uint64_t count = ranks.rank() == 1 ? last : 2;
      shards.push_back(sharding.shard(ranks, catalog, {{{0, {2 * std::uint64_t{ranks.rank()}}, {count}}}}, {}).value());
      if (shards.size() > 1) kept.at(ranks.rank()).push_back(shards.back().schedule() == shards.end()[-2].schedule());
    }
  });
  for (const std::vector<bool>& one : kept) CHECK(one == std::vector{true, false, true});
}

TEST_CASE_FIXTURE(BoxFixture, "what travels goes in bounded rounds, and of rows little does") {
  constexpr std::uint64_t kRows = 2048, kColumns = 3072;
  const Sample sample({.plan = {{"w", Role::frozen, DType::c128, {kRows, kColumns}}}}, 1);
  Boxes columns;
  Boxes rows;
  for (std::uint64_t rank = 0; rank < 2; ++rank) {
    columns.push_back({{{0, {0, rank * kColumns / 2}, {kRows, kColumns / 2}}}});
    rows.push_back({{{0, {rank * 1001, 0}, {rank == 0 ? 1001 : kRows - 1001, kColumns}}}});
  }
  const Job by_columns = save(sample, columns);
  check_written(sample, by_columns);
  CHECK(by_columns.leaders_bytes > 4 * kRoundBytes);
  CHECK(by_columns.most_bytes_at_once < 2 * kRoundBytes);
  CHECK(save(sample, rows).leaders_bytes < kPieceBytes);
}

}  // namespace
}  // namespace ckpt::testing
