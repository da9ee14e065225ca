// The configuration, the plan and the starting values.
#include <doctest/doctest.h>

#include <limits>

#include "tests/trainer/kernels/support.h"
#include "trainer/model/torch_normal.h"
#include "trainer/model/transformer.h"

namespace ckpt::testing {
namespace {

constexpr ModelConfig kGpt2Small{.layers = 12, .heads = 12, .channels = 768, .context = 1024, .vocab = 50257};
constexpr std::uint64_t kLargest = std::numeric_limits<std::uint64_t>::max();

TEST_CASE("a configuration that cannot be built is refused by its flag") {
  CHECK(check_config(kGpt2Small));
  const std::pair<ModelConfig, const char*> cases[] = {
      {{0, 1, 1, 1, 1}, "--layers"},
      {{1, 0, 1, 1, 1}, "--heads"},
      {{1, 1, kLargest, 1, 1}, "--channels"},
      {{1, 1, 1, 0, 1}, "--context"},
      {{1, 5, 48, 1, 1}, "divisible"},
      {{1, 1, 1, 1, 1ULL << 31}, "--vocab"},
      {{1, 2, 6, 1, 1, Arch::llama}, "pairs"},
      {{1, 2, 8, 1, 1, Arch::gpt2, NormKind::group, 3}, "--norm-groups"},
      {{1, 2, 8, 1, 1, Arch::gpt2, NormKind::rms, 2}, "--norm group"},
      {{1, 4, 8, 1, 1, Arch::llama, NormKind::rms, 1, 0, 3}, "--kv-heads"},
      {{1, 4, 8, 1, 1, Arch::gpt2, NormKind::rms, 1, 0, 2}, "--arch llama"}};
  for (const auto& bad : cases) {
    const Status status = check_config(bad.first);
    REQUIRE_FALSE(status);
    CHECK(status.error().code == Code::BadUsage);
    CHECK(status.error().message.find(bad.second) != std::string::npos);
  }
}

TEST_CASE("the plan of GPT-2 small has its published size and Hugging Face's names") {
  const Plan plan = model_plan(kGpt2Small);
  Size parameters = 0;
  for (const Storage& storage : plan) parameters = parameters + Size::product(storage.shape);
  CHECK(parameters.saturated() == 124'439'808);
  REQUIRE(plan.size() == 148);
  CHECK(plan[0].aliases == std::vector<std::string>{"lm_head.weight"});
  CHECK(plan[0].init == "normal(0, 0.02)");
  CHECK(plan[4].name == "h.0.attn.c_attn.weight");
  CHECK(plan[4].shape == Shape{2304, 768});
  CHECK(plan.back().name == "ln_f.bias");
  CHECK(plan.back().init == "zeros");
}

TEST_CASE("the working memory is known beforehand, and saturates") {
  const std::uint64_t gradients = 4 * std::uint64_t{124'439'808};
  const std::uint64_t logits = 4 * std::uint64_t{1024} * 50257;
  Plan plan = model_plan(kGpt2Small);
  const auto bytes = [&](const Passes& passes) { return Transformer::working_bytes(kGpt2Small, plan, passes); };
  CHECK(bytes({1, 1024}) > gradients + logits);
  CHECK(bytes({1, 1024}) < 3 * gradients);
  CHECK(bytes({std::uint64_t{1} << 54, 1024}) == kLargest);
  CHECK(bytes({1, kLargest}) == kLargest);

  const std::uint64_t in_blocks = bytes({1, 1024}) - gradients - logits;
  CHECK(bytes({1, 1024, Purpose::recompute}) < gradients + logits + in_blocks / 5);
  CHECK(bytes({1, 1024, Purpose::evaluate}) < logits + in_blocks / 5);
  for (Storage& storage : plan) {
    if (!storage.name.starts_with("h.11.")) storage.role = Role::frozen;
  }
  CHECK(bytes({1, 1024}) < gradients / 10 + logits + in_blocks / 5);
}

// From PyTorch 2.13: manual_seed(42), then empty(count).normal_() for each count.
TEST_CASE("normal draws are PyTorch's, for whole blocks, ragged tails and tensors shorter than a block") {
  const std::pair<std::size_t, Doubles> first_middle_last[] = {{32, {1.9269153, 1.6423169, 0.8598585}},
                                                               {21, {-1.3846737, 1.8113178, 1.1753677}},
                                                               {3, {-0.6778203, -0.5920337, -0.6381968}},
                                                               {2, {-1.9187372, -0.6441153, -0.6441153}},
                                                               {1000, {-0.3387423, -0.2615736, 0.7042104}}};
  TorchNormal normal(42);
  for (const auto& draw : first_middle_last) {
    Floats values(draw.first);
    normal.fill(values, 1);
    CHECK(relative_error(Floats{values.front(), values[draw.first / 2], values.back()}, draw.second) < 2e-6);
  }
}

// From PyTorch 2.13: manual_seed(7), then normal_ on each matrix in model order.
TEST_CASE("a new model has GPT-2's starting values") {
  const ModelConfig config{.layers = 2, .heads = 1, .channels = 6, .context = 5, .vocab = 11};
  State state = State::create(model_plan(config)).value();
  for (const std::span<std::byte> field : state.spans()) std::fill(field.begin(), field.end(), std::byte{1});
  initialise_model(config, 7, state);
  const std::pair<const char*, Doubles> first_and_last[] = {{"wte.weight", {-0.016402690, 0.007834909}},
                                                            {"wpe.weight", {0.011443979, 0.023709042}},
                                                            {"h.0.attn.c_proj.weight", {-0.002330208, -0.015639765}},
                                                            {"h.1.mlp.c_fc.weight", {-0.025909463, -0.017630134}},
                                                            {"h.1.mlp.c_proj.weight", {0.006853481, -0.001288546}},
                                                            {"h.1.ln_2.weight", {1, 1}},
                                                            {"h.1.mlp.c_fc.bias", {0, 0}}};
  for (const auto& tensor : first_and_last) {
    const std::span<float> values = state.floats(state.find(tensor.first).value());
    CHECK(relative_error(Floats{values.front(), values.back()}, tensor.second) < 2e-6);
  }
}

TEST_CASE("metadata with five sizes alone describes the plain GPT-2") {
  const Value five = Value::Map{{"arch", "gpt2"},  {"layers", 12},    {"heads", 12},
                                {"channels", 768}, {"context", 1024}, {"vocab", 50257}};
  CHECK(config_from(five).value() == kGpt2Small);
}

}  // namespace
}  // namespace ckpt::testing
