#include "trainer/sampler.h"

#include <vector>

#include "trainer/kernels/softmax.h"

namespace ckpt {
namespace {

// In [0, 1).
float draw_coin(std::uint64_t& generator) {
  generator ^= generator >> 12;
  generator ^= generator << 25;
  generator ^= generator >> 27;
  return static_cast<float>((generator * 0x2545'f491'4f6c'dd1d) >> 40) * 0x1p-24F;
}

// The last token also takes what rounding leaves short of 1.
std::int32_t choose(std::span<const float> probabilities, float coin) {
  float sum = 0;
  std::size_t token = 0;
  for (; token + 1 < probabilities.size(); ++token) {
    sum += probabilities[token];
    if (sum > coin) break;
  }
  return static_cast<std::int32_t>(token);
}

}  // namespace

std::string sample_text(Decoder& decoder, const Vocabulary& vocabulary, std::uint64_t count, std::uint64_t& generator) {
  const std::uint64_t context = decoder.positions();
  std::string text;
  std::vector<std::int32_t> window{vocabulary.end_of_text()};
  std::size_t fed = 0;
  for (std::uint64_t drawn = 0; drawn < count; ++drawn) {
    if (window.size() > context) {
      window.erase(window.begin(), window.end() - static_cast<std::ptrdiff_t>((context + 1) / 2));
      fed = 0;
    }
    const std::span<float> probabilities = decoder.next_logits(std::span(window).subspan(fed), fed);
    fed = window.size();
    softmax(probabilities);
    window.push_back(choose(probabilities, draw_coin(generator)));
    text += vocabulary.piece(window.back());
  }
  return text;
}

}  // namespace ckpt
