#pragma once

#include "format/run/shard.h"
#include "tools/python/native/bridge.h"

namespace ckpt::python {

// Ranks whose messages a Python function carries. ckpt/_native.pyi describes it.
class PythonRanks final : public Ranks {
 public:
  PythonRanks(unsigned rank, unsigned size, const nb::object& carry, int channel = 0)
      : rank_(rank),
        size_(size),
        channel_(channel),
        carry_(carry),
        background_(channel == 0 ? std::make_unique<PythonRanks>(rank, size, carry, 1) : nullptr) {}

  [[nodiscard]] unsigned rank() const override { return rank_; }
  [[nodiscard]] unsigned size() const override { return size_; }
  [[nodiscard]] Ranks& background() override { return background_ ? *background_ : *this; }
  [[nodiscard]] Sharding& sharding() { return sharding_; }

 private:
  [[nodiscard]] Status transfer(std::span<const Message> sends, std::span<const Message> receives) override;

  unsigned rank_, size_;
  int channel_;
  nb::object carry_;
  std::unique_ptr<PythonRanks> background_;
  Sharding sharding_;
};

void bind_ranks(nb::module_& module);

}  // namespace ckpt::python
