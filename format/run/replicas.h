#pragma once

#include "format/run/shard.h"

namespace ckpt {

// Collective. Fails with ReplicaMismatch, which names the field and the ranks, if two of them hold the same box with
// different bits. The error's rank is one that differs from most.
[[nodiscard]] Status compare_replicas(Ranks& ranks, const Shard& shard, const Work& work);

}  // namespace ckpt
