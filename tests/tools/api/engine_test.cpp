// What an engine with mixed precision and device memory needs of the library.
#include <doctest/doctest.h>

#include <algorithm>
#include <numeric>

#include "tests/support/files.h"
#include "tests/tools/api/support.h"

namespace ckpt::testing {
namespace {

// Its memory holds every byte inverted, so that one which was reached directly shows.
Device inverting_device() {
  return {[](const void* buffer, std::uint64_t offset, std::span<std::byte> out) {
            const auto* from = static_cast<const std::byte*>(buffer) + offset;
            std::transform(from, from + out.size(), out.begin(), std::bit_not());
          },
          [](void* buffer, std::uint64_t offset, std::span<const std::byte> in) {
            std::ranges::transform(in, static_cast<std::byte*>(buffer) + offset, std::bit_not());
          }};
}

// Weights and moments in bf16, of several pieces, with master weights and a slot of another shape.
struct Mixed {
  static constexpr std::uint64_t kRows = 700, kCols = 801;

  explicit Mixed(int seed)
      : weight(kRows * kCols), first(weight), second(weight), master(weight.size()), factor(kRows, seed) {
    for (std::size_t i = 0; i < weight.size(); ++i) {
      weight[i] = (i + seed) % 30011;
      first[i] = (3 * i + seed) % 30011;
      second[i] = (5 * i + seed) % 30011;
      master[i] = static_cast<float>(i * seed);
    }
  }
  bool operator==(const Mixed&) const = default;

  std::vector<Tensor> tensors() {
    return {{.name = "w",
             .dtype = DType::bf16,
             .shape = {kRows, kCols},
             .data = weight.data(),
             .slots = {{.name = "exp_avg", .dtype = DType::bf16, .data = first.data()},
                       {.name = "exp_avg_sq", .dtype = DType::bf16, .data = second.data()},
                       {.name = "master", .data = master.data()},
                       {.name = "rows", .dtype = DType::i32, .shape = {{kRows}}, .data = factor.data()}}}};
  }

  std::vector<std::uint16_t> weight, first, second;
  std::vector<float> master;
  std::vector<std::int32_t> factor;
};

TEST_CASE("moments in 16 bits, slots and groups come back, and a checkpoint lists them first") {
  const Scratch scratch;
  const std::vector<OptimizerSettings> optimizers{{"adam", "AdamW", {{{{"lr", 0.5}}, {}}, {{{"lr", 0.25}}, {"w"}}}}};
  save(scratch / "a.ckpt", Mixed(1).tensors(), "note", {.optimizers = optimizers, .step = 9});

  Checkpoint file(scratch / "a.ckpt");
  CHECK(file.format() == "ckpt");
  CHECK(file.step() == 9);
  CHECK(file.metadata() == "note");
  CHECK(file.optimizers() == optimizers);
  const std::vector<StoredTensor> stored = file.tensors();
  REQUIRE(stored.size() == 1);
  std::string slots;
  for (const StoredTensor::Slot& slot : stored[0].slots) {
    slots += slot.name + ' ' + std::string(dtype_name(slot.dtype)) + ' ' + std::to_string(slot.shape.size()) + ';';
  }
  CHECK(slots == "exp_avg bf16 2;exp_avg_sq bf16 2;master f32 2;rows i32 1;");
  Mixed loaded(2);
  file.load(loaded.tensors());
  CHECK((loaded == Mixed(1)));

  CHECK(says(refusal([&] { save(scratch / "b.ckpt", loaded.tensors(), {}, {.optimizers = {{}}}); }),
             "in no optimizer's group"));
}

TEST_CASE("a run gives its groups back, and never drops a slot") {
  const Scratch scratch;
  const std::vector<OptimizerSettings> optimizers{{.class_name = "AdamW", .groups = {{{{"lr", 0.5}}, {"w"}}}}};
  Mixed state(1), loaded(2);
  Run run(scratch / "run");
  run.resume(state.tensors());
  run.start_save(1, state.tensors(), {}, optimizers);
  run.wait();
  std::vector<Tensor> fewer = loaded.tensors();
  fewer[0].slots.pop_back();
  CHECK(says(refusal([&] { run.resume(fewer); }), "optimizer.w.rows is extra"));
  CHECK((loaded == Mixed(2)));
  CHECK(run.resume(loaded.tensors()).value().optimizers == optimizers);
  CHECK((loaded == state));
}

TEST_CASE("a resume never drops a weight's own count of updates") {
  const Scratch scratch;
  float weight = 1, mean = 2, square = 3;
  std::uint64_t updates = 3;
  const Tensor uncounted{.name = "w", .data = &weight, .first_moment = &mean, .second_moment = &square};
  Tensor counted = uncounted;
  counted.step = &updates;
  Run run(scratch / "run");
  run.resume({&counted, 1});
  run.save(3, {&counted, 1});
  CHECK(run.resume({&uncounted, 1}).value().step == 3);
  run.save(5, {&counted, 1});
  weight = 0;
  updates = 0;
  CHECK(says(refusal([&] { run.resume({&uncounted, 1}); }), "w has a step of its own, 3"));
  CHECK(weight == 0);
  run.resume({&counted, 1});
  CHECK((weight == 1 && updates == 3));
}

TEST_CASE("a device's memory is reached through its functions alone") {
  const Scratch scratch;
  constexpr std::uint64_t kCount = 9'000'001;  // more than a load takes at once
  std::vector<std::int32_t> plain(kCount), inverted(kCount);
  std::iota(plain.begin(), plain.end(), 0);
  Tensor tensor{.name = "a", .dtype = DType::i32, .shape = {kCount}, .data = plain.data()};
  save(scratch / "host.ckpt", {&tensor, 1});
  tensor.data = inverted.data();
  tensor.device = inverting_device();
  load(scratch / "host.ckpt", {&tensor, 1});
  CHECK(std::ranges::equal(plain, inverted, {}, {}, std::bit_not()));
  save(scratch / "device.ckpt", {&tensor, 1});
  CHECK((read_file(scratch / "device.ckpt") == read_file(scratch / "host.ckpt")));

  tensor.device = {.read = [](auto...) { throw std::runtime_error("it fell off the bus"); }};
  const Error failure = refusal([&] { save(scratch / "never.ckpt", {&tensor, 1}); });
  CHECK((failure.name == "a" && says(failure, "it fell off the bus")));
  CHECK_FALSE(std::filesystem::exists(scratch / "never.ckpt"));
  CHECK(says(refusal([&] { load(scratch / "host.ckpt", {&tensor, 1}); }), "without `write`"));
}

TEST_CASE("another program's file is listed, and loaded in part and in another dtype") {
  const Scratch scratch;
  const std::string header =
      R"({"a":{"dtype":"F32","shape":[2],"data_offsets":[0,8]},"b":{"dtype":"U8","shape":[],"data_offsets":[8,9]}})";
  const float values[] = {1, -2};
  write_file(scratch / "file", std::string{static_cast<char>(header.size()), 0, 0, 0, 0, 0, 0, 0} + header +
                                   std::string(reinterpret_cast<const char*>(values), sizeof values) + "b");
  Checkpoint file(scratch / "file");
  CHECK(file.format() == "safetensors");
  REQUIRE(file.tensors().size() == 2);
  CHECK(file.tensors()[0].shape == std::vector<std::uint64_t>{2});
  CHECK(file.tensors()[1].dtype == DType::u8);
  CHECK(refusal([&] { std::ignore = file.attachment("a"); }).code == Code::NoSuchField);

  std::vector<std::uint16_t> narrow(2);
  const std::vector<Tensor> tensors{{.name = "a", .dtype = DType::bf16, .shape = {2}, .data = narrow.data()}};
  CHECK(says(refusal([&] { file.load(tensors, {.cast = true}); }), "b is extra"));
  CHECK(says(refusal([&] { file.load(tensors, {.partial = true}); }), "a is stored as f32"));
  file.load(tensors, {.partial = true, .cast = true});
  CHECK(narrow == std::vector<std::uint16_t>{0x3f80, 0xc000});
}

// Loads all that it lists, into memory that is made from the list.
void load_as_listed(Checkpoint& file, const LoadOptions& options = {}) {
  std::vector<std::vector<std::byte>> memory;
  const auto allocate = [&](const auto& stored) -> void* {
    const auto bytes =
        std::accumulate(stored.shape.begin(), stored.shape.end(), dtype_width(stored.dtype), std::multiplies());
    return memory.emplace_back(bytes).data();
  };
  std::vector<Tensor> tensors;
  for (const StoredTensor& stored : file.tensors()) {
    tensors.push_back({.name = stored.name, .dtype = stored.dtype, .shape = stored.shape, .data = allocate(stored)});
    for (const StoredTensor::Slot& slot : stored.slots)
      tensors.back().slots.push_back({slot.name, slot.dtype, slot.shape, allocate(slot)});
  }
  REQUIRE_FALSE(tensors.empty());
  file.load(tensors, options);
}

TEST_CASE("every format loads as it is listed" * doctest::skip(shared_missing())) {
  for (const char* name : {"bf16-amsgrad.pt", "dcp", "hf-trainer", "llmc-run", "sharded", "tiny.gguf", "views.pt"}) {
    INFO(std::string(name));
    Checkpoint file(shared_path("data/foreign") / name);
    load_as_listed(file, {.assume_model_order = true});
  }
  const Checkpoint folder(shared_path("data/foreign/sharded"));
  CHECK(std::ranges::count(folder.attachments(), "config.json") == 1);
  CHECK(folder.attachment("config.json") == read_file(shared_path("data/foreign/sharded/config.json")));
}

TEST_CASE("moments whose weights are only guessed are refused" * doctest::skip(shared_missing())) {
  Checkpoint file(shared_path("data/foreign/nanogpt.pt"));
  CHECK(refusal([&] { load_as_listed(file); }).code == Code::UnpairedState);
}

}  // namespace
}  // namespace ckpt::testing
