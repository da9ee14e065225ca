// Softmax, embeddings, SwiGLU, rotary positions and the optimizer.
#include "trainer/kernels/elementwise.h"

#include <doctest/doctest.h>

#include <cmath>
#include <numeric>

#include "tests/trainer/kernels/reference.h"
#include "trainer/kernels/adamw.h"
#include "trainer/kernels/embedding.h"
#include "trainer/kernels/scalar_math.h"
#include "trainer/kernels/softmax.h"

namespace ckpt::testing {
namespace {

std::vector<std::int32_t> tokens_below(std::size_t limit, std::size_t count) {
  std::vector<std::int32_t> tokens;
  for (std::size_t i = 0; i < count; ++i) tokens.push_back(static_cast<std::int32_t>((i * i * 7 + limit - 1) % limit));
  return tokens;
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
  std::vector expected{Doubles(d_out.size()), widen(by_token), Doubles(by_position.size()), Doubles(d_out.size())};
  for (std::size_t i = 0; i < d_out.size(); ++i) {
    const std::size_t in_tokens = tokens[i / kChannels] * kChannels + i % kChannels;
    expected[0][i] = static_cast<double>(by_token[in_tokens]) + by_position[i % by_position.size()];
    expected[3][i] = by_token[in_tokens];
    expected[1][in_tokens] += d_out[i];
    expected[2][i % by_position.size()] += d_out[i];
  }
  const auto compute = [&] {
    std::vector out{unwritten(d_out.size()), by_token, unwritten(by_position.size()), unwritten(d_out.size())};
    embedding_forward(tokens, kSeq, kChannels, by_token.data(), by_position.data(), out[0].data());
    embedding_forward(tokens, kSeq, kChannels, by_token.data(), nullptr, out[3].data());
    embedding_backward_tokens(tokens, kChannels, d_out.data(), out[1].data());
    embedding_backward_positions(kBatch, kSeq, kChannels, d_out.data(), out[2].data());
    return out;
  };
  check_kernel(compute, expected, 1e-6);
}

TEST_CASE("add_into adds every term") {
  const Floats before = random_floats(45001, 1);
  const Floats terms = random_floats(before.size(), 2);
  const auto compute = [&] {
    std::vector out(1, before);
    add_into(out[0], terms.data());
    return out;
  };
  check_kernel(compute, {reference::plus(widen(before), widen(terms))}, 6e-8);
}

void check_swiglu(std::size_t rows, std::size_t width, float scale) {
  const Floats gate_up = random_floats(2 * rows * width, 1, scale);
  const Floats d_hidden = random_floats(rows * width, 2);
  std::vector expected{Doubles(d_hidden.size()), Doubles(gate_up.size())};
  for (std::size_t i = 0; i < d_hidden.size(); ++i) {
    const std::size_t at = i + i / width * width;
    const double gate = gate_up[at];
    const double up = gate_up[at + width];
    const double open = 1 / (1 + std::exp(-gate));
    expected[0][i] = gate * open * up;
    expected[1][at] = d_hidden[i] * up * open * (1 + gate * (1 - open));
    expected[1][at + width] = d_hidden[i] * gate * open;
  }
  const auto compute = [&] {
    std::vector out{unwritten(d_hidden.size()), unwritten(gate_up.size())};
    swiglu_forward(rows, width, gate_up.data(), out[0].data());
    swiglu_backward(rows, width, gate_up.data(), d_hidden.data(), out[1].data());
    return out;
  };
  check_kernel(compute, expected, 1e-6);
}

TEST_CASE("SwiGLU and its gradient match their references, also where the exponential overflows") {
  check_swiglu(1, 3, 1);
  check_swiglu(101, 107, 6);
  check_swiglu(3, 32, 500);
}

TEST_CASE("rotary angles fall geometrically with the channel, from any first position") {
  constexpr std::size_t kHalf = 6, kFirst = 5, kCount = 9;
  Floats angles = unwritten(kCount * 2 * kHalf);
  rotary_angles(500, {}, 2 * kHalf, kFirst, kCount, angles.data());
  Doubles expected;
  for (std::size_t i = 0; i < angles.size(); ++i) {
    const std::size_t position = kFirst + i / (2 * kHalf);
    const double angle = static_cast<double>(position) * std::pow(500, -static_cast<double>(i % kHalf) / kHalf);
    expected.push_back(i % (2 * kHalf) < kHalf ? std::cos(angle) : std::sin(angle));
  }
  CHECK_LE(relative_error(angles, expected), 1e-6);
}

void check_rotation(std::size_t heads, std::size_t half) {
  constexpr std::size_t kSeq = 37, kRows = 5 * kSeq;
  const std::size_t stride = 2 * half * heads + 7;
  const Floats angles = random_floats(kSeq * 2 * half, 1);
  const Floats values = random_floats(kRows * stride, 2);
  std::vector expected(2, widen(values));
  for (std::size_t row = 0; row < kRows; ++row) {
    for (std::size_t pair = 0; pair < heads * half; ++pair) {
      const std::size_t at = row * stride + pair + pair / half * half;
      const double cos = angles[row % kSeq * 2 * half + pair % half];
      for (const std::size_t backward : {0, 1}) {
        const double sin = (backward == 1 ? -1.0 : 1.0) * angles[row % kSeq * 2 * half + half + pair % half];
        expected[backward][at] = values[at] * cos - values[at + half] * sin;
        expected[backward][at + half] = values[at + half] * cos + values[at] * sin;
      }
    }
  }
  const auto compute = [&] {
    std::vector out(2, values);
    const Rotation op{kRows, kSeq, heads, 2 * half, stride, angles.data()};
    rotate_forward(op, out[0].data());
    rotate_backward(op, out[1].data());
    return out;
  };
  check_kernel(compute, expected, 2e-7);
}

TEST_CASE("a rotation turns the heads both ways, and leaves the rest of a row") {
  check_rotation(1, 1);
  check_rotation(3, 21);
  check_rotation(2, 32);
}

TEST_CASE("the portable exponential keeps its stated accuracy over its whole range") {
  double worst = 0;
  for (int step = -7000; step <= 7000; ++step) {
    worst = std::max(worst, std::abs(kernels::portable_exp(step / 10.0) / std::exp(step / 10.0) - 1));
  }
  CHECK(worst < 1e-12);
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
