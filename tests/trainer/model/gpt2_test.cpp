#include "trainer/model/gpt2.h"

#include <doctest/doctest.h>
#include <sys/mman.h>

#include <cmath>
#include <numeric>

#include "tests/trainer/kernels/reference.h"
#include "trainer/kernels/adamw.h"
#include "trainer/model/init.h"

namespace ckpt::testing {
namespace {

constexpr ModelConfig kOdd{.layers = 2, .heads = 3, .channels = 48, .context = 41, .vocab = 67};

struct Batch {
  Batch(std::size_t batch, std::size_t length) : seq(length) {
    for (const float value : random_floats(2 * batch * seq, 9, kOdd.vocab)) {
      (inputs.size() < batch * seq ? inputs : targets).push_back(static_cast<std::int32_t>(std::abs(value)));
    }
  }
  [[nodiscard]] Gpt2 model(const State& state) const {
    return Gpt2::create(kOdd, state, inputs.size() / seq, seq).value();
  }

  std::size_t seq;
  std::vector<std::int32_t> inputs, targets;
};

// Large values everywhere, so that no term is too small to be missed. They depend on a storage's name alone.
State random_state(Plan plan) {
  State state = State::create(std::move(plan)).value();
  for (std::size_t i = 0; i < state.plan().size(); ++i) {
    const Storage& storage = state.plan()[i];
    const auto seed = static_cast<unsigned>(std::hash<std::string>()(storage.name));
    const Floats values = random_floats(state.floats(i).size(), seed, storage.shape.size() == 2 ? 0.3F : 1);
    std::copy(values.begin(), values.end(), state.floats(i).begin());
  }
  return state;
}

std::vector<Doubles> wide_weights(const State& state) {
  std::vector<Doubles> weights;
  for (std::size_t i = 0; i < state.plan().size(); ++i) weights.push_back(widen(state.floats(i)));
  return weights;
}

Doubles reference_logits(const std::vector<Doubles>& w, const Batch& batch) {
  using namespace reference;
  constexpr std::size_t c = kOdd.channels;
  const AttentionShape shape{batch.inputs.size() / batch.seq, batch.seq, kOdd.heads, c / kOdd.heads};
  Doubles x(batch.inputs.size() * c);
  for (std::size_t i = 0; i < x.size(); ++i) x[i] = w[0][batch.inputs[i / c] * c + i % c] + w[1][i % (batch.seq * c)];
  const Doubles* p = &w[2];
  for (std::size_t layer = 0; layer < kOdd.layers; ++layer, p += 12) {
    const Doubles qkv = linear(layer_norm(x, p[0], p[1]), p[2], c, p[3]);
    x = plus(x, linear(attention(shape, qkv).front(), p[4], c, p[5]));
    x = plus(x, linear(gelu(linear(layer_norm(x, p[6], p[7]), p[8], c, p[9])), p[10], 4 * c, p[11]));
  }
  return linear(layer_norm(x, p[0], p[1]), w[0], c);
}

TEST_CASE("in an odd shape the loss matches a plain model, and the gradients its finite differences") {
  const Batch batch(3, 7);
  const State state = random_state(model_plan(kOdd));
  const std::vector<Doubles> weights = wide_weights(state);
  const auto loss_at = [&](const auto& w) {
    return reference::cross_entropy(reference_logits(w, batch), batch.targets);
  };
  const double loss = loss_at(weights);
  Gpt2 model = batch.model(state);
  // An earlier batch must leave nothing behind.
  static_cast<void>(model.loss_and_gradients(batch.targets, batch.inputs));
  CHECK(std::abs(model.loss_and_gradients(batch.inputs, batch.targets) - loss) < 2e-6);
  CHECK(std::abs(model.loss(batch.inputs, batch.targets) - loss) < 2e-6);

  constexpr double kStep = 1e-8;
  double all_squares = 0;
  for (std::size_t i = 0; i < weights.size(); ++i) {
    CAPTURE(state.plan()[i].name);
    const Doubles gradient = widen(model.gradient(i));
    const Floats direction = random_floats(weights[i].size(), i);
    std::vector<Doubles> moved = weights;
    for (std::size_t j = 0; j < direction.size(); ++j) moved[i][j] += kStep * direction[j];
    const double slope = std::inner_product(gradient.begin(), gradient.end(), direction.begin(), 0.0);
    const double squares = std::inner_product(gradient.begin(), gradient.end(), gradient.begin(), 0.0);
    CHECK(std::abs(slope - (loss_at(moved) - loss) / kStep) < 2e-5 * std::sqrt(squares));
    all_squares += squares;
  }
  CHECK(std::abs(model.gradient_norm() / std::sqrt(all_squares) - 1) < 1e-6);
}

TEST_CASE("decoding token by token gives the plain model's probabilities, and can start again") {
  const Batch batch(2, kOdd.context);
  const State state = random_state(model_plan(kOdd));
  const Doubles logits = reference_logits(wide_weights(state), batch);
  Gpt2 model = batch.model(state);
  CHECK(model.next_probabilities(0, 1).empty());
  for (std::size_t row = 0; row < batch.inputs.size(); ++row) {
    const double* const first = &logits[row * kOdd.vocab];
    const Doubles expected = reference::softmax({first, first + kOdd.vocab});
    CHECK(relative_error(model.next_probabilities(batch.inputs[row], row % batch.seq), expected) < 5e-6);
  }
  CHECK(model.next_probabilities(0, kOdd.context).empty());
  CHECK(model.next_probabilities(kOdd.vocab, 0).empty());
}

// Everything that two updates from a seed produce.
std::vector<Floats> train_briefly() {
  const Batch batch(3, 37);
  State state = State::create(model_plan(kOdd)).value();
  initialise_gpt2(kOdd, 5, state);
  Gpt2 model = batch.model(state);
  std::vector<Floats> outputs;
  for (std::uint64_t step = 1; step <= 2; ++step) {
    outputs.push_back({model.loss_and_gradients(batch.inputs, batch.targets), model.gradient_norm()});
    for (std::size_t i = 0; i < state.plan().size(); ++i) {
      adamw_update({.step = step, .weight_decay = 0.1}, state.floats(i), state.floats(i, FieldKind::first_moment),
                   state.floats(i, FieldKind::second_moment), model.gradient(i));
    }
  }
  const auto keep = [&](std::span<const float> values) { outputs.emplace_back(values.begin(), values.end()); };
  for (const Field& field : state.layout().fields()) keep(state.floats(field.storage, field.kind));
  for (std::size_t position = 0; position < 20; ++position)
    keep(model.next_probabilities(batch.inputs[position], position));
  return outputs;
}

TEST_CASE("training gives the same bytes on any number of threads") {
  for (const int threads : {2, 3, 5}) {
    CHECK(agree(train_briefly, kernels::active_kernels(), kernels::active_kernels(), threads));
  }
}

TEST_CASE("training gives the same bytes on AVX2 and on 16 plain lanes" * doctest::skip(!kernels::avx2_kernels())) {
  CHECK(agree(train_briefly, *kernels::avx2_kernels(), sixteen_plain_lanes(), 1));
}

TEST_CASE("training gives the same bytes on AVX2 and on AVX-512" * doctest::skip(!kernels::avx512_kernels())) {
  CHECK(agree(train_briefly, *kernels::avx2_kernels(), *kernels::avx512_kernels(), 3));
}

TEST_CASE("frozen storages get no gradient, and the others get the same bytes, in any order of the plan") {
  const Batch batch(3, 7);
  const State whole = random_state(model_plan(kOdd));
  Gpt2 expected = batch.model(whole);
  const float loss = expected.loss_and_gradients(batch.inputs, batch.targets);

  for (const std::string_view learns : {"bias", "weight", "h.1.mlp.c_fc", "wpe", "ln_f", "nothing"}) {
    CAPTURE(learns);
    Plan plan = model_plan(kOdd);
    for (Storage& storage : plan) {
      if (storage.name.find(learns) == std::string::npos) storage.role = Role::frozen;
    }
    plan.push_back({.name = "other", .role = Role::trainable, .shape = {3}});
    std::reverse(plan.begin(), plan.end());
    const State state = random_state(plan);
    Gpt2 model = batch.model(state);
    CHECK(model.loss_and_gradients(batch.inputs, batch.targets) == loss);
    for (std::size_t i = 0; i < plan.size(); ++i) {
      const std::optional<std::size_t> twin = whole.find(plan[i].name);
      const bool trained = twin && plan[i].role == Role::trainable;
      CHECK(same_bytes(model.gradient(i), trained ? expected.gradient(*twin) : std::span<float>()));
    }
  }
}

TEST_CASE("the passes run on a state that cannot be written") {
  const Batch batch(1, 5);
  const State state = random_state(model_plan(kOdd));
  REQUIRE(mprotect(state.bytes(0).data(), state.layout().extent(), PROT_READ) == 0);
  Gpt2 model = batch.model(state);
  CHECK(std::isfinite(model.loss_and_gradients(batch.inputs, batch.targets)));
  CHECK(model.next_probabilities(1, 0).size() == kOdd.vocab);
}

TEST_CASE("a NaN in any parameter reaches the loss and the gradient's norm") {
  const Batch batch(1, 5);
  const State state = random_state(model_plan(kOdd));
  Gpt2 model = batch.model(state);
  for (std::size_t i = 0; i < state.plan().size(); ++i) {
    const float before = std::exchange(state.floats(i)[3], NAN);
    CHECK(std::isnan(model.loss_and_gradients(batch.inputs, batch.targets)));
    CHECK(std::isnan(model.gradient_norm()));
    state.floats(i)[3] = before;
  }
  CHECK(std::isfinite(model.loss_and_gradients(batch.inputs, batch.targets) + model.gradient_norm()));
}

TEST_CASE("a state, a shape or a batch that does not fit the model is refused") {
  const auto refusal = [](const Plan& plan, std::uint64_t batch, std::uint64_t seq) {
    const Result<Gpt2> model = Gpt2::create(kOdd, State::create(plan).value(), batch, seq);
    return model ? std::nullopt : std::optional(model.error().code);
  };
  const Plan good = model_plan(kOdd);
  CHECK(refusal(good, 0, 1) == Code::BadUsage);
  CHECK(refusal(good, 1, kOdd.context + 1) == Code::BadUsage);
  CHECK(refusal(good, std::uint64_t{1} << 60, 32) == Code::OutOfMemory);
  CHECK(refusal({good.begin(), good.end() - 1}, 1, 1) == Code::PlanMismatch);
  Plan turned = good;
  std::swap(turned[4].shape[0], turned[4].shape[1]);
  CHECK(refusal(turned, 1, 1) == Code::PlanMismatch);

  const State state = random_state(good);
  Gpt2 model = Batch(1, 2).model(state);
  for (const std::vector<std::int32_t>& bad : {std::vector{1}, {1, -1}, {1, kOdd.vocab}}) {
    CHECK(std::isnan(model.loss_and_gradients(bad, std::vector{1, 2})));
    CHECK(std::isnan(model.loss(std::vector{1, 2}, bad)));
  }
}

}  // namespace
}  // namespace ckpt::testing
