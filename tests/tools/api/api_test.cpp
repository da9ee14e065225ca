#include <doctest/doctest.h>

#include <cmath>
#include <csignal>

#include "tests/support/files.h"
#include "tests/tools/api/support.h"

namespace ckpt::testing {
namespace {

struct Buffers {
  explicit Buffers(float value) : weight(6, value), first(6, value + 1), second(6, value + 2), mask(2, value + 3) {}
  std::vector<float> weight, first, second, mask;
  std::uint64_t step = 0;
  bool operator==(const Buffers&) const = default;

  std::vector<Tensor> tensors() {
    return {{"w", DType::f32, {2, 3}, weight.data(), first.data(), second.data(), &step, false, {"head"}},
            {.name = "mask", .shape = {2}, .data = mask.data(), .is_buffer = true}};
  }
};

TEST_CASE("tensors load by name or alias, in any order") {
  const Scratch scratch;
  Buffers saved(1);
  saved.step = 12;
  save(scratch / "a.ckpt", saved.tensors(), Value::Map{{"epoch", 3}});
  Buffers loaded(9);
  std::vector<Tensor> tensors = loaded.tensors();
  tensors[0].name = "head";
  std::swap(tensors[0], tensors[1]);
  CHECK(load(scratch / "a.ckpt", tensors)["epoch"].count() == 3);
  CHECK(loaded == saved);
  Buffers at_once(9);
  CHECK(load_in_one_pass(scratch / "a.ckpt", at_once.tensors())["epoch"].count() == 3);
  CHECK(at_once == saved);
}

TEST_CASE("an unhealthy state is told of, and replaces a healthy file only by leave") {
  const Scratch scratch;
  for (const bool in_buffer : {false, true}) {
    const std::filesystem::path path = scratch / (in_buffer ? "a.ckpt" : "b.ckpt");
    Buffers state(1);
    state.mask[0] = -INFINITY;
    CHECK_FALSE(save(path, state.tensors()));
    const std::string good = read_file(path);
    (in_buffer ? state.mask : state.weight)[1] = NAN;
    CHECK(refusal([&] { save(path, state.tensors()); }).name == (in_buffer ? "mask" : "w"));
    CHECK((read_file(path) == good));
    CHECK(save(scratch / (in_buffer ? "c.ckpt" : "d.ckpt"), state.tensors()).value().code == Code::NonFinite);
    CHECK(save(path, state.tensors(), {}, {.allow_unhealthy = true}).has_value());
    CHECK(save(path, state.tensors()).has_value() != in_buffer);
  }
  CHECK(std::distance(std::filesystem::directory_iterator(scratch.path()), {}) == 4);
}

TEST_CASE("a run tells of a step that is unhealthy") {
  const Scratch scratch;
  Buffers state(1);
  Run run(scratch / "run");
  run.resume(state.tensors());
  CHECK_FALSE(run.save(1, state.tensors()));
  state.weight[0] = NAN;
  CHECK(run.save(2, state.tensors()).value().name == "w");
  run.start_save(3, state.tensors());
  CHECK(run.wait().value().name == "w");
}

TEST_CASE("a refused load changes nothing, and lists every name that does not fit") {
  const Scratch scratch;
  save(scratch / "a.ckpt", Buffers(1).tensors());
  Buffers loaded(9);
  std::vector<Tensor> tensors = loaded.tensors();
  tensors[0].shape = {3, 2};
  tensors[1].name = "veil";
  const Error mismatch = refusal([&] { load(scratch / "a.ckpt", tensors); });
  CHECK(mismatch.code == Code::PlanMismatch);
  for (const char* line : {"w is stored as f32 [2, 3]", "veil is missing", "mask is extra"}) {
    CHECK(mismatch.message.find(line) != std::string::npos);
  }

  std::string bytes = read_file(scratch / "a.ckpt");
  bytes[4096 + 192] ^= 1;  // in the last field
  write_file(scratch / "a.ckpt", bytes);
  CHECK(refusal([&] { load(scratch / "a.ckpt", loaded.tensors()); }).field == "second-moment");
  CHECK(loaded == Buffers(9));
  CHECK(refusal([&] { load_in_one_pass(scratch / "a.ckpt", loaded.tensors()); }).field == "second-moment");
}

TEST_CASE("a run resumes what it saved, and never drops moments") {
  const Scratch scratch;
  Buffers state(1);
  {
    Run run(scratch / "run");
    CHECK(refusal([&] { run.save(1, state.tensors()); }).code == Code::BadUsage);
    CHECK_FALSE(run.resume(state.tensors()));
    run.save(1, Buffers(5).tensors());
    run.start_save(2, state.tensors(), "second");
    run.start_save(2, state.tensors(), "another second");
    CHECK(refusal([&] { run.wait(); }).code == Code::StepNotNewer);
  }
  Buffers loaded(9);
  Run run(scratch / "run");
  std::vector<Tensor> without_moments = loaded.tensors();
  without_moments[0].first_moment = without_moments[0].second_moment = nullptr;
  CHECK(refusal([&] { run.resume(without_moments); }).code == Code::PlanMismatch);
  const Run::Resumed resumed = run.resume(loaded.tensors()).value();
  CHECK(resumed.step == 2);
  CHECK(resumed.metadata == "second");
  CHECK(loaded == state);
}

TEST_CASE("a run saves when it is due, keeps by its scores, tells its events and goes back") {
  const Scratch scratch;
  Buffers state(1);
  std::vector<std::uint64_t> saved;
  std::string last;
  const auto on_event = [&](const Value& event) {
    last = *event["event"].as<std::string>();
    if (last == "saved" && event["bytes"].count() > 0) saved.push_back(*event["step"].count());
  };
  const RunSettings settings{.keep = 1,
                             .keep_best = 1,
                             .best = "loss",
                             .save_every = "2",
                             .stop_on = {SIGUSR1},
                             .on_warning = [](const std::string&) {},
                             .on_event = on_event};
  {
    Run run(scratch / "run", settings);
    run.resume(state.tensors());
    for (std::uint64_t step = 1; !run.stop_requested(); ++step) {
      run.log(step, {{"loss", step == 2 ? NAN : std::abs(4.0 - static_cast<double>(step))}});
      if (step == 7) std::raise(SIGUSR1);
      if (run.due(step)) run.save(step, state.tensors());
    }
  }
  CHECK(saved == std::vector<std::uint64_t>{2, 4, 6, 7});
  CHECK(last == "stopped");
  CHECK((std::signal(SIGUSR1, SIG_DFL) == SIG_DFL));
  Run run(scratch / "run", settings);
  CHECK(refusal([&] { run.resume(state.tensors(), 6); }).message.find("steps: 4, 7.") != std::string::npos);
  CHECK(run.resume(state.tensors(), 4).value().step == 4);
  CHECK(refusal([&] { Run(scratch / "other", {.save_every = "soon"}); }).code == Code::BadUsage);
}

TEST_CASE("no unhealthy step and no fall back to an older one goes untold") {
  const Scratch scratch;
  std::vector<std::string> said;
  const OnWarning note = [&](const std::string& message) { said.push_back(message); };
  Buffers good(1), diverged(NAN), loaded(9);
  {
    Run run(scratch / "run", 0, note);
    run.resume(good.tensors());
    run.start_save(1, diverged.tensors());
    CHECK(!run.save(2, good.tensors()));
    CHECK(run.save(3, diverged.tensors()));
  }
  load(scratch / "run", loaded.tensors(), note);
  CHECK(loaded == good);
  REQUIRE(said.size() == 3);
  CHECK(said[0].starts_with("Step 1 is saved, but marked unhealthy"));
  CHECK(said[2].starts_with("Skipped step 3"));
}

}  // namespace
}  // namespace ckpt::testing
