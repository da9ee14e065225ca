// How Llama 3.1 and its successors slow their rotary positions down, to reach past the context of their first training.
#pragma once

#include <numbers>

namespace ckpt {

// A pair of channels that turned more than `high_turns` times within the original context keeps its frequency. One that
// turned fewer than `low_turns` times is `factor` times slower, and between the two the frequency is interpolated.
struct RotaryScaling {
  double factor = 8, low_turns = 1, high_turns = 4, original_context = 8192;

  // In f32 and in transformers' order, since an error in the last place grows with the position.
  [[nodiscard]] float scaled(float frequency) const {
    const auto narrow = [](double number) { return static_cast<float>(number); };
    const float wavelength = 1 / frequency * narrow(2 * std::numbers::pi);
    if (wavelength < narrow(original_context / high_turns)) return frequency;
    if (wavelength > narrow(original_context / low_turns)) return frequency / narrow(factor);
    const float kept = (1 / wavelength * narrow(original_context) - narrow(low_turns)) / narrow(high_turns - low_turns);
    return (1 - kept) * frequency / narrow(factor) + kept * frequency;
  }

  bool operator==(const RotaryScaling&) const = default;
};

}  // namespace ckpt
