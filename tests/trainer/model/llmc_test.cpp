// The model against what llm.c computes from the same weights.
#include <doctest/doctest.h>

#include <cstring>

#include "tests/support/files.h"
#include "tests/trainer/kernels/support.h"
#include "trainer/model/transformer.h"

namespace ckpt::testing {
namespace {

constexpr ModelConfig kConfig{.layers = 2, .heads = 4, .channels = 64, .context = 64, .vocab = 257};
constexpr std::size_t kPaddedVocab = 384, kBatch = 2, kSeq = 64;

// The 32-bit words that follow a file's header.
class Words {
 public:
  explicit Words(std::string_view name) : bytes_(read_file(shared_path(name))) {}

  template <class T>
  std::vector<T> next(std::size_t count) {
    REQUIRE(offset_ + count * sizeof(T) <= bytes_.size());
    std::vector<T> words(count);
    std::memcpy(words.data(), bytes_.data() + offset_, count * sizeof(T));
    offset_ += count * sizeof(T);
    return words;
  }

  // By storage. llm.c pads the vocabulary, and keeps each tensor's layers together.
  std::vector<Floats> tensors(const State& state) {
    constexpr std::size_t kInBlock = 12;
    std::vector<Floats> all(state.plan().size());
    const auto read = [&](std::size_t storage) { all[storage] = next<float>(state.floats(storage).size()); };
    read(0);
    next<float>((kPaddedVocab - kConfig.vocab) * kConfig.channels);
    read(1);
    for (std::size_t tensor = 0; tensor < kInBlock; ++tensor) {
      for (std::size_t layer = 0; layer < kConfig.layers; ++layer) read(2 + layer * kInBlock + tensor);
    }
    read(all.size() - 2);
    read(all.size() - 1);
    REQUIRE(offset_ == bytes_.size());
    return all;
  }

 private:
  std::string bytes_;
  std::size_t offset_ = 1024;
};

TEST_CASE("the logits, the loss and every gradient are llm.c's" * doctest::skip(shared_missing())) {
  const State state = State::create(model_plan(kConfig)).value();
  const std::vector<Floats> weights = Words("data/llmc/model.bin").tensors(state);
  for (std::size_t i = 0; i < weights.size(); ++i)
    std::copy(weights[i].begin(), weights[i].end(), state.floats(i).begin());
  Transformer model = Transformer::create(kConfig, state, {kBatch, kSeq}).value();

  Words expected("data/llmc/debug_state.bin");
  const auto inputs = expected.next<std::int32_t>(kBatch * kSeq);
  const auto targets = expected.next<std::int32_t>(kBatch * kSeq);
  const std::span<const float> logits = model.logits(inputs);
  for (std::size_t row = 0; row < inputs.size(); ++row) {
    const Doubles wanted = widen(expected.next<float>(kConfig.vocab));
    CHECK(relative_error(logits.subspan(row * model.logit_stride(), kConfig.vocab), wanted) < 5e-6);
  }
  CHECK(std::abs(model.loss_and_gradients(inputs, targets) - expected.next<float>(1).front()) < 5e-6);
  const std::vector<Floats> gradients = expected.tensors(state);
  for (std::size_t i = 0; i < gradients.size(); ++i) {
    CAPTURE(state.plan()[i].name);
    CHECK(relative_error(model.gradient(i), widen(gradients[i])) < 1e-5);
  }
}

}  // namespace
}  // namespace ckpt::testing
