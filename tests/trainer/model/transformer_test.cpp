#include "trainer/model/transformer.h"

#include <doctest/doctest.h>
#include <sys/mman.h>

#include <cmath>
#include <numeric>

#include "tests/trainer/kernels/reference.h"
#include "trainer/kernels/adamw.h"
#include "trainer/kernels/isa.h"
#include "trainer/kernels/softmax.h"
#include "trainer/model/decoder.h"

namespace ckpt::testing {
namespace {

constexpr ModelConfig kOdd{.layers = 2, .heads = 3, .channels = 48, .context = 41, .vocab = 67};

// Between them, every part that an architecture can have.
constexpr auto kVariants = std::to_array<ModelConfig>({
    kOdd,
    {3, 3, 48, 41, 67, Arch::gpt2, NormKind::batch},
    {.layers = 3,
     .heads = 4,
     .channels = 44,
     .context = 241,
     .vocab = 67,
     .arch = Arch::llama,
     .kv_heads = 2,
     .head_size = 14,
     .hidden = 75,
     .tied = false},
    {2, 3, 42, 41, 67, Arch::llama, NormKind::group, 2},
    {.layers = 2,
     .heads = 2,
     .channels = 36,
     .context = 41,
     .vocab = 67,
     .arch = Arch::qwen2,
     .kv_heads = 1,
     .rope_scaling = RotaryScaling{4, 1, 4, 32}},
    {.layers = 3,
     .heads = 4,
     .channels = 30,
     .context = 41,
     .vocab = 67,
     .arch = Arch::qwen3,
     .kv_heads = 2,
     .head_size = 22},
});

struct Batch {
  Batch(std::size_t batch, std::size_t length) : seq(length) {
    for (const float value : random_floats(2 * batch * seq, 9, kOdd.vocab)) {
      (inputs.size() < batch * seq ? inputs : targets).push_back(static_cast<std::int32_t>(std::abs(value)));
    }
  }
  [[nodiscard]] Transformer model(const State& state, const ModelConfig& config = kOdd,
                                  Purpose purpose = Purpose::train, Precision precision = Precision::f32) const {
    return Transformer::create(config, state, {inputs.size() / seq, seq, purpose, {}, precision}).value();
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
    std::transform(values.begin(), values.end(), state.floats(i).begin(),
                   [&](float value) { return storage.name.ends_with("_var") ? 1.5F + value : value; });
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
  Transformer model = batch.model(state);
  // An earlier batch must leave nothing behind.
  static_cast<void>(model.loss_and_gradients(batch.targets, batch.inputs));
  CHECK(std::abs(model.loss_and_gradients(batch.inputs, batch.targets) - loss) < 2e-6);
  CHECK(std::abs(model.loss(batch.inputs, batch.targets) - loss) < 2e-6);

  constexpr double kStep = 1e-8;
  for (std::size_t i = 0; i < weights.size(); ++i) {
    CAPTURE(state.plan()[i].name);
    const Doubles gradient = widen(model.gradient(i));
    const Floats direction = random_floats(weights[i].size(), i);
    std::vector<Doubles> moved = weights;
    for (std::size_t j = 0; j < direction.size(); ++j) moved[i][j] += kStep * direction[j];
    const double slope = std::inner_product(gradient.begin(), gradient.end(), direction.begin(), 0.0);
    const double squares = std::inner_product(gradient.begin(), gradient.end(), gradient.begin(), 0.0);
    CHECK(std::abs(slope - (loss_at(moved) - loss) / kStep) < 2e-5 * std::sqrt(squares));
  }
}

TEST_CASE("decoding token by token gives the plain model's probabilities, and can start again") {
  const Batch batch(2, kOdd.context);
  const State state = random_state(model_plan(kOdd));
  const Doubles logits = reference_logits(wide_weights(state), batch);
  Decoder decoder = Decoder::create(kOdd, state, 1000).value();
  const auto next = [&](std::int32_t token, std::uint64_t position) {
    return decoder.next_logits({&token, 1}, position);
  };
  CHECK(next(0, 1).empty());
  for (std::size_t row = 0; row < batch.inputs.size(); ++row) {
    const double* const first = &logits[row * kOdd.vocab];
    const Doubles expected = reference::softmax({first, first + kOdd.vocab});
    const std::span<float> probabilities = next(batch.inputs[row], row % batch.seq);
    softmax(probabilities);
    CHECK(relative_error(probabilities, expected) < 5e-6);
  }
  CHECK(next(0, kOdd.context).empty());
  CHECK(next(kOdd.vocab, 0).empty());
}

TEST_CASE("every kind of model decodes, in runs of any length, to the logits of its forward pass") {
  for (const ModelConfig& config : kVariants) {
    const Batch batch(1, config.context);
    const State state = random_state(model_plan(config));
    Transformer model = batch.model(state, config, Purpose::evaluate);
    const std::span<const float> logits = model.logits(batch.inputs);
    Decoder decoder = Decoder::create(config, state, config.context).value();
    std::size_t fed = 0;
    for (const std::size_t run : {std::size_t{1}, std::size_t{5}, config.context - 7, std::size_t{1}}) {
      const std::span<float> decoded = decoder.next_logits(std::span(batch.inputs).subspan(fed, run), fed);
      fed += run;
      CHECK(relative_error(decoded, widen(logits.subspan((fed - 1) * model.logit_stride(), config.vocab))) < 2e-5);
    }
  }
}

// Everything that two updates from a seed produce, for each kind of model and in both precisions.
std::vector<Floats> train_briefly_for(Purpose purpose) {
  const Batch batch(3, 37);
  std::vector<Floats> outputs;
  const auto keep = [&](std::span<const float> values) { outputs.emplace_back(values.begin(), values.end()); };
  for (std::size_t variant = 0; variant < 2 * kVariants.size(); ++variant) {
    const ModelConfig& config = kVariants.at(variant / 2);
    const State state = State::create(model_plan(config)).value();
    initialise_model(config, 5, state);
    Transformer model = batch.model(state, config, purpose, variant % 2 == 0 ? Precision::f32 : Precision::bf16);
    for (std::uint64_t step = 1; step <= 2; ++step) {
      outputs.push_back({model.loss_and_gradients(batch.inputs, batch.targets)});
      for (std::size_t i = 0; i < state.plan().size(); ++i) {
        if (state.plan()[i].role != Role::trainable) continue;
        adamw_update({.step = step, .weight_decay = 0.1}, state.floats(i), state.floats(i, FieldKind::first_moment),
                     state.floats(i, FieldKind::second_moment), model.gradient(i));
      }
      model.store_running_statistics();
    }
    for (const Field& field : state.layout().fields()) keep(state.floats(field.storage, field.kind));
    Decoder decoder = Decoder::create(config, state, 20).value();
    keep(decoder.next_logits(std::span(batch.inputs).first(9), 0));
    for (std::size_t position = 9; position < 20; ++position)
      keep(decoder.next_logits({&batch.inputs[position], 1}, position));
  }
  return outputs;
}

std::vector<Floats> train_briefly() { return train_briefly_for(Purpose::train); }

TEST_CASE("recomputing the activations changes no byte") {
  CHECK(std::ranges::equal(train_briefly_for(Purpose::recompute), train_briefly(), same_bytes));
}

TEST_CASE("training gives the same bytes on any number of threads") {
  for (const int threads : {2, 3, 5}) {
    CHECK(agree(train_briefly, kernels::active_kernels(), kernels::active_kernels(), threads));
  }
}

TEST_CASE("training gives the same bytes on this processor and on 16 plain lanes" *
          doctest::skip(isa_name() == "baseline")) {
  CHECK(agree(train_briefly, kernels::active_kernels(), sixteen_plain_lanes(), 1));
}

TEST_CASE("training gives the same bytes on AVX2 and on AVX-512" * doctest::skip(!kernels::avx512_kernels())) {
  CHECK(agree(train_briefly, *kernels::avx2_kernels(), *kernels::avx512_kernels(), 3));
}

TEST_CASE("in bf16 the loss and every gradient are near those of f32, and the activations take less memory") {
  const Batch batch(3, 37);
  for (const ModelConfig& config : kVariants) {
    const State state = State::create(model_plan(config)).value();
    initialise_model(config, 5, state);
    Transformer exact = batch.model(state, config);
    Transformer rounded = batch.model(state, config, Purpose::train, Precision::bf16);
    const float loss = rounded.loss_and_gradients(batch.inputs, batch.targets);
    const float error = std::abs(loss - exact.loss_and_gradients(batch.inputs, batch.targets));
    CHECK((error > 0 && error < 1e-3));
    if (config.norm != NormKind::batch) CHECK(rounded.loss(batch.inputs, batch.targets) == loss);
    for (std::size_t i = 0; i < state.plan().size(); ++i) {
      CAPTURE(state.plan()[i].name);
      // Batch norm takes out whatever is added to all rows alike, so there a bias's gradient is only noise.
      if (config.norm == NormKind::batch && state.plan()[i].name.ends_with("bias")) continue;
      CHECK(relative_error(rounded.gradient(i), widen(exact.gradient(i))) < 0.03);
    }
  }
  constexpr ModelConfig kDeep{.layers = 48, .heads = 3, .channels = 48, .context = 1024, .vocab = 67};
  const auto bytes = [&](Precision precision) {
    return Transformer::working_bytes(kDeep, model_plan(kDeep), {.batch = 16, .seq = 1024, .precision = precision});
  };
  CHECK(bytes(Precision::bf16) < bytes(Precision::f32) * 6 / 10);
}

void check_frozen(const ModelConfig& config, Purpose purpose, Precision precision) {
  const Batch batch(3, 7);
  const State whole = random_state(model_plan(config));
  Transformer expected = batch.model(whole, config, Purpose::train, precision);
  const float loss = expected.loss_and_gradients(batch.inputs, batch.targets);

  // Each weight in turn is the only one that learns.
  for (const Storage& learner : whole.plan()) {
    CAPTURE(learner.name);
    Plan plan = whole.plan();
    for (Storage& storage : plan) {
      if (storage.role == Role::trainable && storage.name != learner.name) storage.role = Role::frozen;
    }
    std::reverse(plan.begin(), plan.end());
    const State state = random_state(plan);
    Transformer model = batch.model(state, config, purpose, precision);
    std::ignore = model.loss_and_gradients(batch.targets, batch.inputs);
    CHECK(model.loss_and_gradients(batch.inputs, batch.targets) == loss);
    for (std::size_t i = 0; i < plan.size(); ++i) {
      const bool trained = plan[i].role == Role::trainable;
      CHECK(same_bytes(model.gradient(i), trained ? expected.gradient(plan.size() - 1 - i) : std::span<float>()));
    }
  }
}

TEST_CASE("frozen storages get no gradient, and the others get the same bytes, in any order of the plan") {
  for (const ModelConfig& config : kVariants) {
    for (const Purpose purpose : {Purpose::train, Purpose::recompute}) {
      for (const Precision precision : {Precision::f32, Precision::bf16}) check_frozen(config, purpose, precision);
    }
  }
}

TEST_CASE("the passes run on a state that cannot be written") {
  const Batch batch(1, 5);
  const State state = random_state(model_plan(kOdd));
  REQUIRE(mprotect(state.bytes(0).data(), state.layout().extent(), PROT_READ) == 0);
  Transformer model = batch.model(state);
  CHECK(std::isfinite(model.loss_and_gradients(batch.inputs, batch.targets)));
  CHECK(Decoder::create(kOdd, state, 5).value().next_logits(batch.inputs, 0).size() == kOdd.vocab);
}

TEST_CASE("a NaN in any parameter reaches the loss and the gradient") {
  const Batch batch(1, 5);
  const State state = random_state(model_plan(kOdd));
  Transformer model = batch.model(state);
  for (std::size_t i = 0; i < state.plan().size(); ++i) {
    const float before = std::exchange(state.floats(i)[3], NAN);
    CHECK(std::isnan(model.loss_and_gradients(batch.inputs, batch.targets)));
    CHECK(std::isnan(euclidean_norm(model.gradient(0))));
    state.floats(i)[3] = before;
  }
  CHECK(std::isfinite(model.loss_and_gradients(batch.inputs, batch.targets) + euclidean_norm(model.gradient(0))));
}

TEST_CASE("a state, a shape or a batch that does not fit the model is refused") {
  const auto refusal = [](const Plan& plan, std::uint64_t batch, std::uint64_t seq) {
    const Result<Transformer> model = Transformer::create(kOdd, State::create(plan).value(), {batch, seq});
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
  Transformer model = Batch(1, 2).model(state);
  for (const std::vector<std::int32_t>& bad : {std::vector{1}, {1, -1}, {1, kOdd.vocab}}) {
    CHECK(std::isnan(model.loss_and_gradients(bad, std::vector{1, 2})));
    CHECK(std::isnan(model.loss(std::vector{1, 2}, bad)));
  }
}

}  // namespace
}  // namespace ckpt::testing
