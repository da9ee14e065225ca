// From a program's tensors to what its rank has of a checkpoint.
#pragma once

#include "format/run/shard.h"
#include "tools/api/ckpt.h"

namespace ckpt {

struct Contents {
  std::span<const Tensor> tensors;
  const Value& metadata;
  std::span<const OptimizerSettings> optimizers;
  std::optional<std::uint64_t> step;
};

// Collective. The checkpoint has every tensor that any rank lists. The shard refers to the tensors' memory alone.
[[nodiscard]] Result<Shard> shard_of(Ranks& ranks, Sharding& sharding, const Contents& contents,
                                     const Path& destination);

}  // namespace ckpt
