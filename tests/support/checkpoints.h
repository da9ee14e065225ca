// Checkpoints for tests.
#pragma once

#include <doctest/doctest.h>

#include <algorithm>
#include <memory>
#include <random>

#include "format/file/source.h"
#include "format/file/state.h"

namespace ckpt::testing {

// The value of a result that must not have failed.
template <class T>
T must(Result<T> result) {
  if (!result) FAIL(describe(result.error()));
  return detail::unwrap(std::move(result));
}

// The name of a result's code, or "ok".
template <class T>
std::string outcome(const Result<T>& result) {
  return result ? "ok" : std::string(code_name(result.error().code));
}

// A state whose bytes follow from a seed. Each byte is below 64, so that every float in it is finite and positive.
struct Sample {
  Manifest manifest;
  State state;

  Sample(Manifest described, unsigned seed)
      : manifest(std::move(described)), state(must(State::create(manifest.plan))) {
    refill(seed);
  }

  // One weight with its moments, and one buffer.
  static Sample at_step(std::uint64_t step, std::uint64_t elements = 100) {
    return {
        {.step = step, .plan = {{"w", Role::trainable, DType::f32, {elements}}, {"b", Role::state, DType::u8, {3}}}},
        static_cast<unsigned>(step)};
  }

  void refill(unsigned seed) const {
    std::minstd_rand generator(seed + 1);
    for (const std::span<std::byte> field : state.spans()) {
      for (std::byte& byte : field) byte = static_cast<std::byte>(generator() >> 8 & 63);
    }
  }

  [[nodiscard]] std::unique_ptr<Source> source() const { return must(MemorySource::make(manifest, state.spans())); }

  // Whether the source has this manifest and these bytes.
  [[nodiscard]] bool equals(const Source& other) const {
    if (other.catalog().manifest() != manifest) return false;
    const State loaded = must(State::create(manifest.plan));
    must(read_fields(other, loaded.spans(), {}));
    return std::ranges::equal(state.spans(), loaded.spans(), std::ranges::equal);
  }
};

}  // namespace ckpt::testing
