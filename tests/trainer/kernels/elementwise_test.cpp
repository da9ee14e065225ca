// Layer norm, softmax, embeddings and the optimizer.
#include <doctest/doctest.h>

#include <cmath>
#include <numeric>

#include "tests/trainer/kernels/reference.h"
#include "trainer/kernels/adamw.h"
#include "trainer/kernels/embedding.h"
#include "trainer/kernels/softmax.h"

namespace ckpt::testing {
namespace {

std::vector<std::int32_t> tokens_below(std::size_t limit, std::size_t count) {
  std::vector<std::int32_t> tokens;
  for (std::size_t i = 0; i < count; ++i) tokens.push_back(static_cast<std::int32_t>((i * i * 7 + limit - 1) % limit));
  return tokens;
}

void check_layer_norm(std::size_t rows, std::size_t channels) {
  Floats in = random_floats(rows * channels, 1);
  for (float& value : in) value += 3;
  const Floats weight = random_floats(channels, 2);
  const Floats bias = random_floats(channels, 3);
  const Floats d_out = random_floats(in.size(), 4);
  const Floats earlier = random_floats(in.size(), 5);
  std::vector<Doubles> expected = reference::layer_norm_backward(widen(in), widen(weight), widen(d_out));
  expected.push_back(reference::plus(expected[0], widen(earlier)));
  expected.push_back(reference::layer_norm(widen(in), widen(weight), widen(bias)));

  const auto compute = [&] {
    std::vector out{unwritten(in.size()), unwritten(channels), unwritten(channels), earlier, unwritten(in.size())};
    Floats statistics = unwritten(2 * rows);
    const LayerNorm op{rows, channels, in.data(), weight.data(), bias.data(), out[4].data(), statistics.data()};
    layer_norm_forward(op);
    layer_norm_backward(op, {d_out.data(), out[0].data(), out[1].data(), nullptr});
    layer_norm_backward(op, {d_out.data(), out[3].data(), nullptr, out[2].data(), true});
    return out;
  };
  check_kernel(compute, expected, 2e-6);
}

TEST_CASE("layer norm and its gradients match their references") {
  check_layer_norm(1, 5);
  check_layer_norm(9, 48);
  check_layer_norm(403, 107);
}

void check_cross_entropy(std::size_t rows, std::size_t classes) {
  const Floats logits = random_floats(rows * classes, 1, 8);
  const std::vector<std::int32_t> targets = tokens_below(classes, rows);
  Doubles gradient;
  for (std::size_t row = 0; row < rows; ++row) {
    Doubles shares = reference::softmax(widen(std::span(logits).subspan(row * classes, classes)));
    shares[targets[row]] -= 1;
    for (const double share : shares) gradient.push_back(share / static_cast<double>(rows));
  }
  const auto compute = [&] {
    Floats values = logits;
    Floats row_losses = unwritten(rows);
    const float loss = cross_entropy(values.data(), classes, classes, targets, row_losses.data());
    return std::vector{values, Floats{loss}};
  };
  check_kernel(compute, {gradient, {reference::cross_entropy(widen(logits), targets)}}, 5e-7);
}

TEST_CASE("the cross-entropy and its gradient match their references") {
  check_cross_entropy(1, 1);
  check_cross_entropy(5, 11);
  check_cross_entropy(171, 257);
  check_cross_entropy(2, 50257);
}

TEST_CASE("every probability is accurate, however small") {
  Floats values;
  for (int i = 0; i < 5000; ++i) values.push_back(200 - static_cast<float>(i) / 64);
  const Doubles expected = reference::softmax(widen(values));
  softmax(values);
  double worst = 0;
  for (std::size_t i = 0; i < values.size(); ++i) worst = std::max(worst, std::abs(values[i] / expected[i] - 1));
  CHECK(worst < 4e-7);
}

TEST_CASE("a logit that is NaN or infinite makes the loss so") {
  for (const float bad : {NAN, INFINITY}) {
    for (const std::size_t place : {0, 9, 18}) {
      Floats logits = random_floats(19, 1);
      logits[place] = bad;
      float row_loss = 0;
      CHECK_FALSE(std::isfinite(cross_entropy(logits.data(), 19, 19, std::vector{4}, &row_loss)));
    }
  }
}

TEST_CASE("embeddings gather rows, and their gradients add up over repeated tokens") {
  constexpr std::size_t kBatch = 7, kSeq = 61, kChannels = 101, kVocab = 13;
  const std::vector<std::int32_t> tokens = tokens_below(kVocab, kBatch * kSeq);
  const Floats by_token = random_floats(kVocab * kChannels, 1);
  const Floats by_position = random_floats(kSeq * kChannels, 2);
  const Floats d_out = random_floats(tokens.size() * kChannels, 3);
  std::vector expected{Doubles(d_out.size()), widen(by_token), Doubles(by_position.size())};
  for (std::size_t i = 0; i < d_out.size(); ++i) {
    const std::size_t in_tokens = tokens[i / kChannels] * kChannels + i % kChannels;
    expected[0][i] = static_cast<double>(by_token[in_tokens]) + by_position[i % by_position.size()];
    expected[1][in_tokens] += d_out[i];
    expected[2][i % by_position.size()] += d_out[i];
  }
  const auto compute = [&] {
    std::vector out{unwritten(d_out.size()), by_token, unwritten(by_position.size())};
    embedding_forward(tokens, kSeq, kChannels, by_token.data(), by_position.data(), out[0].data());
    embedding_backward_tokens(tokens, kChannels, d_out.data(), out[1].data());
    embedding_backward_positions(kBatch, kSeq, kChannels, d_out.data(), out[2].data());
    return out;
  };
  check_kernel(compute, expected, 1e-6);
}

// Large enough for every setting to move the result far beyond the tolerance.
constexpr AdamWStep kStep{3, 0.1, 0.8, 0.95, 0.01, 0.2, 0.5};

// The weight and both moments.
std::vector<Floats> optimizer_state(std::size_t count) {
  std::vector state{random_floats(count, 1), random_floats(count, 2, 0.1F), random_floats(count, 3, 0.01F)};
  for (float& value : state[2]) value = std::abs(value);
  return state;
}

TEST_CASE("AdamW matches its reference") {
  const Floats gradient = random_floats(45001, 4);
  const std::vector<Floats> before = optimizer_state(gradient.size());
  std::vector expected(3, Doubles(gradient.size()));
  for (std::size_t i = 0; i < gradient.size(); ++i) {
    const double g = gradient[i] * kStep.gradient_scale;
    const double m = expected[1][i] = kStep.beta1 * before[1][i] + (1 - kStep.beta1) * g;
    const double v = expected[2][i] = kStep.beta2 * before[2][i] + (1 - kStep.beta2) * g * g;
    const double direction = m / (1 - std::pow(kStep.beta1, kStep.step)) /
                             (std::sqrt(v / (1 - std::pow(kStep.beta2, kStep.step))) + kStep.eps);
    expected[0][i] = before[0][i] - kStep.lr * (direction + kStep.weight_decay * before[0][i]);
  }
  const auto compute = [&] {
    std::vector<Floats> state = before;
    adamw_update(kStep, state[0], state[1], state[2], gradient);
    return state;
  };
  check_kernel(compute, expected, 3e-7);
}

TEST_CASE("AdamW gives the same bytes range by range as on the whole tensor") {
  const Floats gradient = random_floats(990, 4);
  std::vector<Floats> whole = optimizer_state(gradient.size());
  std::vector<Floats> pieces = whole;
  adamw_update(kStep, whole[0], whole[1], whole[2], gradient);
  for (std::size_t first = 0, count = 0; first < gradient.size(); first += count++) {
    const auto part = [&](auto& values) { return std::span(values).subspan(first, count); };
    adamw_update(kStep, part(pieces[0]), part(pieces[1]), part(pieces[2]), part(gradient));
  }
  for (std::size_t field = 0; field < whole.size(); ++field) CHECK(same_bytes(whole[field], pieces[field]));
}

TEST_CASE("the norm matches its reference, and is not finite if any entry is not") {
  CHECK(euclidean_norm({}) == 0);
  for (const std::size_t count : {1, 37, 4097, 1100003}) {
    Floats values = random_floats(count, 1);
    const Doubles wide = widen(values);
    const double expected = std::sqrt(std::inner_product(wide.begin(), wide.end(), wide.begin(), 0.0));
    check_kernel([&] { return std::vector(1, Floats{euclidean_norm(values)}); }, {{expected}}, 2e-7);
    for (const float bad : {NAN, -INFINITY}) {
      values.back() = bad;
      CHECK_FALSE(std::isfinite(euclidean_norm(values)));
    }
  }
}

}  // namespace
}  // namespace ckpt::testing
