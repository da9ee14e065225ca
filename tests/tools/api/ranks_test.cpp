// The library on several ranks, which are threads here.
#include <doctest/doctest.h>

#include <array>
#include <condition_variable>
#include <deque>
#include <map>
#include <mutex>
#include <numeric>
#include <thread>

#include "tests/support/files.h"
#include "tests/tools/api/support.h"

namespace ckpt::testing {
namespace {

void on_ranks(unsigned size, const std::function<void(const Communicator&)>& job) {
  std::mutex mutex;
  std::condition_variable arrived;
  std::map<std::tuple<int, unsigned, unsigned>, std::deque<std::vector<std::byte>>> queues;
  std::vector<std::jthread> threads;
  threads.reserve(size);
  for (unsigned rank = 0; rank < size; ++rank) {
    const auto exchange = [&, rank](int channel, auto sends, auto receives) {
      std::unique_lock lock(mutex);
      for (const auto& send : sends)
        queues[{channel, rank, send.peer}].emplace_back(send.bytes.begin(), send.bytes.end());
      arrived.notify_all();
      for (const auto& receive : receives) {
        auto& queue = queues[{channel, receive.peer, rank}];
        arrived.wait(lock, [&] { return !queue.empty(); });
        std::ranges::copy(queue.front(), receive.bytes.begin());
        queue.pop_front();
      }
    };
    threads.emplace_back(job, Communicator{rank, size, exchange});
  }
}

constexpr std::uint64_t kRows = 601, kCols = 700;

// A rank's columns of a matrix whose elements are their own numbers, and a bias that all ranks have.
struct Columns {
  explicit Columns(const Communicator& ranks)
      : first(kCols * ranks.rank / ranks.size), count(kCols * (ranks.rank + 1) / ranks.size - first) {
    for (std::uint64_t i = 0; i < kRows * count; ++i) {
      const std::uint64_t number = i / count * kCols + first + i % count;
      values.push_back(static_cast<float>(number));
    }
  }

  std::vector<Tensor> tensors() {
    return {{.name = "matrix", .shape = {kRows, kCols}, .data = values.data(), .box = {{{0, first}, {kRows, count}}}},
            {.name = "bias", .data = &bias}};
  }

  std::uint64_t first, count;
  std::vector<float> values;
  float bias = 5;
};

TEST_CASE("boxes give the file of one process, and any other boxes load it") {
  const Scratch scratch;
  save(scratch / "one.ckpt", Columns({}).tensors());
  on_ranks(3, [&](const Communicator& ranks) {
    save(scratch / "three.ckpt", Columns(ranks).tensors(), {}, {.ranks = ranks});
  });
  CHECK((read_file(scratch / "three.ckpt") == read_file(scratch / "one.ckpt")));
  on_ranks(2, [&](const Communicator& ranks) {
    Columns loaded(ranks);
    std::ranges::fill(loaded.values, 0);
    Checkpoint(scratch / "three.ckpt", {.ranks = ranks}).load(loaded.tensors());
    CHECK((loaded.values == Columns(ranks).values));
  });
}

TEST_CASE("the stages of a pipeline list only their own tensors") {
  const Scratch scratch;
  std::array<float, 2> weights{1, 2}, buffers{3, 4};
  const auto stage = [&](unsigned index) {
    return Tensor{.name = "layer." + std::to_string(index),
                  .data = &weights.at(index),
                  .slots = {{.name = "momentum_buffer", .data = &buffers.at(index)}}};
  };
  const auto sgd = [](std::vector<std::string> names) {
    return std::vector<OptimizerSettings>{{.class_name = "SGD", .groups = {{{{"lr", 0.1}}, std::move(names)}}}};
  };
  save(scratch / "one.ckpt", std::vector{stage(0), stage(1)}, {}, {.optimizers = sgd({"layer.0", "layer.1"})});
  on_ranks(2, [&](const Communicator& ranks) {
    const std::vector mine{stage(ranks.rank)};
    save(scratch / "two.ckpt", mine, {}, {.optimizers = sgd({mine[0].name}), .ranks = ranks});
    weights.at(ranks.rank) = buffers.at(ranks.rank) = 0;
    Checkpoint(scratch / "two.ckpt", {.ranks = ranks}).load(mine);
  });
  CHECK((read_file(scratch / "two.ckpt") == read_file(scratch / "one.ckpt")));
  CHECK((weights == std::array<float, 2>{1, 2} && buffers == std::array<float, 2>{3, 4}));
}

TEST_CASE("a weight's state may be on one rank alone, and the groups may name the weights of all") {
  const Scratch scratch;
  float weight = 1, mean = 2, square = 3, master = 4;
  std::uint64_t step = 5;
  const Tensor a{.name = "a", .data = &weight, .first_moment = &mean, .second_moment = &square, .step = &step};
  Tensor b = a;
  b.name = "b";
  b.slots = {{.name = "master", .data = &master}};
  const OptimizerSettings adam{.class_name = "Adam", .groups = {{{{"lr", 0.1}}, {"b", "a"}}}};
  for (const std::vector<OptimizerSettings>& optimizers : {std::vector{adam}, std::vector<OptimizerSettings>()}) {
    save(scratch / "one.ckpt", std::vector{a, b}, {}, {.optimizers = optimizers});
    on_ranks(3, [&](const Communicator& ranks) {
      const std::array tensors{Tensor{.name = "a", .data = &weight}, a, b};
      save(scratch / "three.ckpt", {&tensors.at(ranks.rank), 1}, {}, {.optimizers = optimizers, .ranks = ranks});
    });
    CHECK((read_file(scratch / "three.ckpt") == read_file(scratch / "one.ckpt")));
  }
}

TEST_CASE("ranks that differ in their arguments are refused") {
  const Scratch scratch;
  save(scratch / "a.ckpt", Columns({}).tensors());
  on_ranks(2, [&](const Communicator& ranks) {
    Columns mine(ranks);
    const bool odd = ranks.rank == 1;
    const auto step = odd ? std::optional<std::uint64_t>(1) : std::nullopt;
    const SaveOptions options{.optimizers = std::vector<OptimizerSettings>(ranks.rank), .ranks = ranks};
    Checkpoint file(scratch / "a.ckpt", {.ranks = ranks});
    Run run(scratch / "run", {.ranks = ranks});
    CHECK(says(refusal([&] { save(scratch / "b.ckpt", mine.tensors(), {}, options); }), "give optimizers"));
    CHECK(says(refusal([&] { file.load(mine.tensors(), {.partial = odd}); }), "partial"));
    CHECK(says(refusal([&] { run.resume(mine.tensors(), step); }), "the step to resume"));
    CHECK(says(refusal([&] { Checkpoint(scratch / "run", {.step = step, .ranks = ranks}); }), "the step to open"));
  });
}

TEST_CASE("a listener that throws fails no call, and leaves no rank waiting") {
  const Scratch scratch;
  std::vector<std::string> warnings;
  const auto on_warning = [&](const std::string& message) {
    warnings.push_back(message);
    throw std::runtime_error("nor this");
  };
  on_ranks(2, [&](const Communicator& ranks) {
    Columns mine(ranks);
    Run run(scratch / "run", {.on_warning = on_warning,
                              .on_event = [](const Value&) { throw std::runtime_error("no service"); },
                              .ranks = ranks});
    run.resume(mine.tensors());
    run.save(1, mine.tensors());
  });
  CHECK(Checkpoint(scratch / "run").step() == 1);
  CHECK(warnings.at(0) == "on_event has failed: no service");
}

TEST_CASE("what is wrong on one rank is thrown on all, and leaves no file") {
  const Scratch scratch;
  const auto check = [&](Code code, const std::function<void(Columns&, std::vector<Tensor>&, Value&)>& spoil) {
    on_ranks(3, [&](const Communicator& ranks) {
      Columns mine(ranks);
      std::vector<Tensor> tensors = mine.tensors();
      Value metadata;
      if (ranks.rank == 2) spoil(mine, tensors, metadata);
      CHECK(refusal([&] { save(scratch / "a.ckpt", tensors, metadata, {.ranks = ranks}); }).code == code);
    });
    CHECK(std::filesystem::is_empty(scratch.path()));
  };
  check(Code::ReplicaMismatch, [](Columns& mine, auto&, auto&) { mine.bias = 6; });
  check(Code::ReplicaMismatch, [](auto&, auto&, Value& metadata) { metadata = 1; });
  check(Code::ReplicaMismatch, [](auto&, auto& tensors, auto&) { tensors[1].dtype = DType::i32; });
  check(Code::MissingShard, [](auto&, auto& tensors, auto&) { --tensors[0].box.value().size[1]; });
  check(Code::ShapeMismatch, [](auto&, auto& tensors, auto&) { ++tensors[0].box.value().origin[1]; });
  check(Code::BadUsage, [](auto&, auto& tensors, auto&) { tensors[0].data = nullptr; });
  check(Code::IoError, [](auto&, auto& tensors, auto&) { tensors[0].device.read = [](auto...) { throw 1; }; });
  CHECK(refusal([&] { save(scratch / "a.ckpt", {}, {}, {.ranks = {.size = 2}}); }).code == Code::BadUsage);
}

TEST_CASE("a resume into boxes that leave a hole changes no tensor") {
  const Scratch scratch;
  on_ranks(2, [&](const Communicator& ranks) {
    Columns mine(ranks);
    std::vector<Tensor> tensors = mine.tensors();
    Run run(scratch / "run", {.ranks = ranks});
    run.resume(tensors);
    run.save(1, tensors);
    mine.bias = 0;
    tensors[0].box.value().size[1] -= ranks.rank;
    const Error error = refusal([&] { run.resume(tensors); });
    CHECK((error.code == Code::MissingShard && says(error, "[0, 699] of matrix")));
    CHECK(mine.bias == 0);
  });
}

TEST_CASE("damage in one rank's share changes no tensor on any") {
  const Scratch scratch;
  save(scratch / "a.ckpt", Columns({}).tensors());
  std::string bytes = read_file(scratch / "a.ckpt");
  bytes[1'500'000] ^= 1;
  write_file(scratch / "a.ckpt", bytes);
  for (const bool partial : {false, true}) {
    on_ranks(2, [&](const Communicator& ranks) {
      Columns mine(ranks);
      mine.values.front() = -1;
      Checkpoint file(scratch / "a.ckpt", {.ranks = ranks});
      CHECK(refusal([&] { file.load(mine.tensors(), {.partial = partial}); }).code == Code::DigestMismatch);
      CHECK(mine.values.front() == -1);
    });
  }
}

TEST_CASE("one rank's request stops all at the same step, which is saved") {
  const Scratch scratch;
  on_ranks(3, [&](const Communicator& ranks) {
    Columns mine(ranks);
    Run run(scratch / "run", {.ranks = ranks});
    run.resume(mine.tensors());
    std::uint64_t step = 0;
    for (bool stop = false; !stop;) {
      if (++step == 4 && ranks.rank == 1) run.request_stop();
      stop = run.stop_requested();
      if (run.due(step)) run.start_save(step, mine.tensors());
    }
    run.wait();
    CHECK(step == 4);
  });
  CHECK(Checkpoint(scratch / "run").step() == 4);
  CHECK(read_file(scratch / "run/events.jsonl").find(R"("event":"stopped")") != std::string::npos);
}

}  // namespace
}  // namespace ckpt::testing
