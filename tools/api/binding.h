// From a program's tensors to the fields of a checkpoint, and back.
#pragma once

#include "format/file/source.h"
#include "tools/api/ckpt.h"

namespace ckpt {

[[nodiscard]] Result<std::unique_ptr<Source>> source_of(std::span<const Tensor> tensors,
                                                        std::optional<std::uint64_t> step, const Value& metadata);

// Where each field of the source goes. Fails with PlanMismatch, listing every name that is missing, extra or reshaped.
// With `whole`, moments that the tensors have no room for are a mismatch too.
[[nodiscard]] Result<FieldSpans> match_fields(const Source& source, std::span<const Tensor> tensors, bool whole);

// Fills the spans that match_fields() gave, and the tensors' steps.
[[nodiscard]] Status fill(const Source& source, const FieldSpans& spans, std::span<const Tensor> tensors);

}  // namespace ckpt
