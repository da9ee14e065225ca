// Several ranks on one run folder, as threads that each have their own view of the disk.
#include "format/run/ranks.h"

#include <latch>
#include <thread>

#include "format/run/background.h"
#include "tests/format/run/run_fixture.h"
#include "tools/bench/simulated_ranks.h"

namespace ckpt::testing {
namespace {

// Ragged sizes, so that shares meet inside blocks; and a weight of several pieces if it is `large`.
Sample ragged_sample(std::uint64_t step, bool large = false) {
  Manifest manifest{.step = step};
  for (const std::uint64_t elements : {3001, 7, 0, large ? 700'001 : 1, 2500, 4099}) {
    const Role role = elements == 7 ? Role::frozen : Role::trainable;
    manifest.plan.push_back({say("w{}", manifest.plan.size()), role, DType::f32, {elements}});
  }
  manifest.plan.push_back({"notes", Role::state, DType::u8, {5003}});
  return {manifest, static_cast<unsigned>(step)};
}

struct JobFixture : RunFixture {
  using Outcomes = std::vector<std::string>;
  std::function<Status(unsigned rank, std::string_view call, const Path&)> hook;

  std::function<bool(unsigned rank)> breaks;

  // What `job` gives on each rank. The leader has the fixture's RunFolder.
  Outcomes on_ranks(unsigned size, const std::function<std::string(RunFolder&, Ranks&)>& job) {
    Outcomes outcomes(size);
    const auto as_a_rank = [&](Ranks& ranks) {
      const unsigned rank = ranks.rank();
      HookedFileSystem own;
      HookedFileSystem& view = rank == 0 ? fs : own;
      view.hook = [&, rank](std::string_view call, const Path& path) {
        return hook ? hook(rank, call, path) : Status();
      };
      outcomes[rank] = rank == 0 ? job(*run, ranks) : job(*RunFolder::follow(own, folder, check_health), ranks);
      view.hook = HookedFileSystem().hook;
    };
    SimulatedRanks::run(size, as_a_rank, breaks);
    return outcomes;
  }

  // Each rank has an equal part of every field, so that most pieces must be put together.
  static Result<Shard> shard_of(const Sample& sample, Ranks& ranks) {
    const std::shared_ptr<const Catalog> catalog = Catalog::make(sample.manifest).value();
    std::vector<Held> boxes;
    FieldSpans memory = sample.state.spans();
    for (const Field& field : catalog->layout().fields()) {
      const std::uint64_t first = field.elements * ranks.rank() / ranks.size();
      memory[boxes.size()] = memory[boxes.size()].subspan(first * dtype_width(field.dtype));
      boxes.push_back({{boxes.size(), {first}, {field.elements * (ranks.rank() + 1) / ranks.size() - first}}});
    }
    return Sharding().shard(ranks, catalog, boxes, [memory](std::size_t box, std::uint64_t start, auto out) {
      std::ranges::copy(memory[box].subspan(start, out.size()), out.begin());
      return Status();
    });
  }

  Outcomes save(unsigned size, const Sample& sample) {
    return on_ranks(size, [&](RunFolder& mine, Ranks& ranks) {
      const Result<Written> written =
          shard_of(sample, ranks).and_then([&](const Shard& shard) { return mine.commit(shard, {}, ranks); });
      return written && written->unhealthy ? "unhealthy" : outcome(written);
    });
  }

  Outcomes choose(unsigned size) {
    return on_ranks(size, [](RunFolder& mine, Ranks& ranks) {
      const Result<Survey> survey = mine.survey({}, ranks);
      return survey ? Path(survey->chosen.value().reader->path()).filename().native() : outcome(survey);
    });
  }
};

TEST_CASE_FIXTURE(JobFixture, "any number of ranks write the file that one process writes") {
  must(reopen());
  for (const unsigned size : {1, 2, 3, 4, 9}) {
    const Sample sample = ragged_sample(size, true);
    CHECK(save(size, sample) == Outcomes(size, "ok"));
    must(write_checkpoint(posix_file_system(), scratch / "alone", *sample.source(), {}, {}));
    CHECK((read_file(folder / step_file_name(size)) == read_file(scratch / "alone")));
  }
  CHECK(must(reopen()) == 9);
}

TEST_CASE_FIXTURE(JobFixture, "the file gets its name only after every rank has synced") {
  must(reopen());
  std::array<std::atomic<bool>, 3> unsynced{};
  std::atomic<int> writers = 0;
  hook = [&](unsigned rank, std::string_view call, const Path& path) -> Status {
    if (!path.filename().native().starts_with("step_")) return {};
    if (call == "sync" && rank == 2) std::this_thread::sleep_for(std::chrono::milliseconds(50));
    if (call == "write_some") writers |= 1 << rank;
    if (call == "write_some" || call == "sync") unsynced.at(rank) = call != "sync";
    if (call == "rename" && (unsynced[0] || unsynced[1] || unsynced[2])) return fail(Code::BadUsage, "too early.");
    return {};
  };
  CHECK(save(3, ragged_sample(1, true)) == Outcomes(3, "ok"));
  CHECK(writers == 7);
}

TEST_CASE_FIXTURE(JobFixture,
                  "a call that fails once on any rank costs nothing, and one that stays failed leaves no marker") {
  must(reopen());
  std::uint64_t step = 0;
  for (const unsigned victim : {0, 2}) {
    for (const bool lasts : {false, true}) {
      for (int failing = 0;; ++failing) {
        std::atomic<int> calls = 0;
        hook = [&](unsigned rank, std::string_view call, const Path& path) -> Status {
          const int number = rank == victim && call != "remove" && call != "pin" ? calls++ : -1;
          if (number == failing || (lasts && number > failing))
            return at(path.native(), fail(Code::IoError, "injected."));
          return {};
        };
        const Outcomes outcomes = save(3, ragged_sample(++step));
        const bool fails = lasts && calls > failing;
        CHECK(outcomes == Outcomes(3, fails ? "IoError" : "ok"));
        CHECK(std::filesystem::exists(folder / marker_name(step)) == !fails);
        if (!fails) CHECK(ragged_sample(step).equals(*must(Reader::open(fs, folder / step_file_name(step)))));
        if (calls <= failing) break;
      }
    }
  }
  CHECK(step > 30);
}

TEST_CASE_FIXTURE(JobFixture, "all ranks pass over a step that one of them finds damaged or unhealthy") {
  must(reopen());
  for (const std::uint64_t step : {1, 2}) CHECK(save(3, ragged_sample(step)) == Outcomes(3, "ok"));
  const Sample diverged = ragged_sample(3);
  diverged.state.floats(5, FieldKind::second_moment).back() = NAN;
  CHECK(save(3, diverged) == Outcomes(3, "unhealthy"));
  CHECK(choose(3) == Outcomes(3, step_file_name(2)));

  const Path file = folder / step_file_name(2);
  const std::string intact = read_file(file);
  const std::unique_ptr<Reader> reader = must(Reader::open(fs, file));
  for (const Field& field : reader->catalog().layout().fields()) {
    if (field.bytes == 0) continue;
    std::string damaged = intact;
    damaged[reader->frame().payload + field.offset] ^= 1;
    write_file(file, damaged);
    CHECK(choose(3) == Outcomes(3, step_file_name(1)));
  }
}

TEST_CASE_FIXTURE(JobFixture, "a rank that cannot read the step, or does not see the folder, stops them all") {
  start_with({1, 2});
  for (const Code code : {Code::PermissionDenied, Code::NotFound}) {
    hook = [code](unsigned rank, std::string_view, const Path&) {
      return rank == 1 ? fail(code, "injected.") : Status();
    };
    const Outcomes expected(2, code == Code::NotFound ? "UnfitFileSystem" : "PermissionDenied");
    CHECK(choose(2) == expected);
    CHECK(save(2, ragged_sample(3)) == expected);
  }
  CHECK(steps() == Steps{1, 2});
}

TEST_CASE_FIXTURE(JobFixture, "every rank gets every rank's text, and an error with all that it says") {
  must(reopen());
  for (const unsigned size : {2, 3, 5, 8}) {
    const Outcomes outcomes = on_ranks(size, [](RunFolder&, Ranks& ranks) {
      std::string seen;
      const std::vector<std::string> all = all_gather(ranks, std::string(ranks.rank(), 'x')).value();
      for (const std::string& text : all) seen += std::to_string(text.size());
      const Error mine{Code::DigestMismatch, "damaged.", "w", "data", 7, "file"};
      const Error got = agree(ranks, ranks.leads() ? Status() : Failure(mine)).error();
      return seen + say(" {} {} {} ", got.name, got.field, got.offset.value_or(0)) + say("{} ", got.rank.value_or(9)) +
             describe(got);
    });
    const std::string sizes = std::string("01234567").substr(0, size);
    CHECK(outcomes == Outcomes(size, sizes + " w data 7 1 file: DigestMismatch: on rank 1, damaged."));
  }
}

TEST_CASE_FIXTURE(JobFixture, "a rank that is lost at any exchange leaves no half step, and none waits for it") {
  must(reopen());
  int lost_saves = 0;
  for (int failing = 0, calls = 0; calls >= failing; ++failing) {
    calls = 0;
    breaks = [&](unsigned rank) { return rank == 1 && calls++ == failing; };
    const std::uint64_t step = failing + 1;
    const Outcomes outcomes = save(3, ragged_sample(step));
    const bool marked = std::filesystem::exists(folder / marker_name(step));
    lost_saves += marked ? 0 : 1;
    if (!marked) CHECK(outcomes == Outcomes(3, "IoError"));
    if (marked) CHECK(ragged_sample(step).equals(*must(Reader::open(fs, folder / step_file_name(step)))));
  }
  CHECK(lost_saves > 10);
}

TEST_CASE_FIXTURE(JobFixture, "ranks save in the background, and try again although their state has moved on") {
  must(reopen());
  const Sample sample = ragged_sample(1, true);
  std::latch released(3);
  std::atomic<bool> failed = false;
  hook = [&](unsigned rank, std::string_view call, const Path&) -> Status {
    if (rank != 2 || call != "sync" || failed.exchange(true)) return {};
    released.wait();
    return fail(Code::IoError, "injected.");
  };
  const Outcomes outcomes = on_ranks(3, [&](RunFolder& mine, Ranks& ranks) {
    Sample live = ragged_sample(1, true);
    BackgroundSaver saver(mine, std::nullopt, 2, ranks.background());
    saver.start(shard_of(live, ranks).value());
    saver.release();
    live.refill(99);
    const Status meanwhile = agree(ranks, Status());
    released.count_down();
    return outcome(meanwhile) + outcome(saver.collect(BackgroundSaver::kForever).value().written);
  });
  CHECK(outcomes == Outcomes(3, "okok"));
  CHECK(failed);
  CHECK(sample.equals(*must(Reader::open(fs, folder / step_file_name(1)))));
}

TEST_CASE_FIXTURE(JobFixture, "ranks may save a step again only with the state that it has") {
  must(reopen());
  Sample sample = ragged_sample(1);
  CHECK(save(3, sample) == Outcomes(3, "ok"));
  CHECK(save(2, sample) == Outcomes(2, "ok"));
  sample.refill(2);
  CHECK(save(3, sample) == Outcomes(3, "StepNotNewer"));
}

TEST_CASE_FIXTURE(JobFixture, "NaN that is new in a buffer makes the step unhealthy, whichever rank writes it") {
  must(reopen());
  for (const std::uint64_t step : {1, 2}) {
    const Sample sample(
        {.step = step, .plan = {{"a", Role::state, DType::f32, {9}}, {"b", Role::state, DType::f32, {9}}}}, 1);
    sample.state.floats(1).back() = step == 2 ? NAN : 0;
    CHECK(save(2, sample) == Outcomes(2, step == 2 ? "unhealthy" : "ok"));
  }
  CHECK(choose(2) == Outcomes(2, step_file_name(1)));
}

}  // namespace
}  // namespace ckpt::testing
