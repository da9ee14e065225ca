// One manifest from those of ranks that list different tensors, as the stages of a pipeline do.
#pragma once

#include "format/file/catalog.h"
#include "format/run/ranks.h"

namespace ckpt {

// Collective. Tensors and members come in the order of the lowest rank that lists them. Whatever two ranks both say
// must be the same, or it fails with ReplicaMismatch. A rank need not have a weight's moments, nor count its steps.
[[nodiscard]] Result<Manifest> merge_manifests(Ranks& ranks, const Manifest& mine);

}  // namespace ckpt
