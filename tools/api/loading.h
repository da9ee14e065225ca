// From a checkpoint to a program's tensors: first all that can be refused, and then all that changes them.
#pragma once

#include "format/run/ranks.h"
#include "tools/api/buffers.h"

namespace ckpt {

[[nodiscard]] std::vector<StoredTensor> stored_tensors(const Catalog& catalog);
[[nodiscard]] std::vector<OptimizerSettings> stored_optimizers(const Catalog& catalog);

// What the checkpoint may have that no rank asks for. `nothing` also covers each element, and the tensors' own steps.
enum class Surplus { nothing, optimizer_state, anything };

struct Targets {
  std::vector<FieldMemory> memories;
  std::vector<std::pair<std::uint64_t*, std::uint64_t>> steps;
  bool has_optimizer_state = false;
};

// Collective. Fails with PlanMismatch, listing every name that is missing, extra or reshaped.
[[nodiscard]] Result<Targets> find_targets(Ranks& ranks, const Source& source, std::span<const Tensor> tensors,
                                           Surplus surplus, bool may_cast = false);

[[nodiscard]] Status fill(const Source& source, const Targets& targets);

}  // namespace ckpt
