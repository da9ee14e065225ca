// Several ranks on one run folder, as threads that each have their own view of the disk.
#include "format/run/together.h"

#include <condition_variable>
#include <deque>
#include <map>
#include <thread>

#include "format/file/shares.h"
#include "tests/format/run/run_fixture.h"

namespace ckpt::testing {
namespace {

struct Post {
  std::mutex mutex;
  std::condition_variable arrived;
  std::map<std::pair<unsigned, unsigned>, std::deque<std::vector<std::byte>>> boxes;  // by sender and receiver
};

class ThreadRank final : public Ranks {
 public:
  ThreadRank(Post& post, unsigned rank, unsigned size) : post_(post), rank_(rank), size_(size) {}
  [[nodiscard]] unsigned rank() const override { return rank_; }
  [[nodiscard]] unsigned size() const override { return size_; }

  void exchange(std::span<const Message> sends, std::span<const Message> receives) override {
    std::unique_lock lock(post_.mutex);
    for (const Message& send : sends)
      post_.boxes[{rank_, send.peer}].emplace_back(send.bytes.begin(), send.bytes.end());
    post_.arrived.notify_all();
    for (const Message& receive : receives) {
      auto& box = post_.boxes[{receive.peer, rank_}];
      post_.arrived.wait(lock, [&] { return !box.empty(); });
      if (box.front().size() != receive.bytes.size()) std::abort();
      std::ranges::copy(box.front(), receive.bytes.begin());
      box.pop_front();
    }
  }

 private:
  Post& post_;
  unsigned rank_, size_;
};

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

  // What `job` gives on each rank. The leader has the fixture's RunFolder.
  Outcomes on_ranks(unsigned size, const std::function<std::string(const SharedRun&)>& job) {
    Post post;
    Outcomes outcomes(size);
    std::vector<std::jthread> threads;
    for (unsigned rank = 0; rank < size; ++rank) {
      threads.emplace_back([&, rank] {
        HookedFileSystem own;
        HookedFileSystem& view = rank == 0 ? fs : own;
        view.hook = [&, rank](std::string_view call, const Path& path) {
          return hook ? hook(rank, call, path) : Status();
        };
        ThreadRank ranks(post, rank, size);
        SharedRun shared{ranks, view, folder, check_health, rank == 0 ? std::move(run) : nullptr};
        outcomes[rank] = job(shared);
        if (rank == 0) run = std::move(shared.run);
        view.hook = HookedFileSystem().hook;
      });
    }
    threads.clear();
    return outcomes;
  }

  // Each rank has zeros in place of the others' pieces.
  Outcomes save(unsigned size, const Sample& sample) {
    const std::unique_ptr<Source> whole = sample.source();
    return on_ranks(size, [&](const SharedRun& shared) {
      const State own = State::create(sample.manifest.plan).value();
      std::ignore = read_fields(OwnShare(*whole, shared.ranks), own.spans(), {});
      const Result<Written> written =
          commit_together(shared, *MemorySource::make(sample.manifest, own.spans()).value(), {});
      return written && written->unhealthy ? "unhealthy" : outcome(written);
    });
  }

  Outcomes choose(unsigned size) {
    return on_ranks(size, [](const SharedRun& shared) {
      const Result<Survey> survey = survey_together(shared, {});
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
          const int number = rank == victim && call != "remove" ? calls++ : -1;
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

}  // namespace
}  // namespace ckpt::testing
