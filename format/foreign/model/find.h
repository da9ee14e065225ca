// Finding a GPT-2 in a Source, whichever program's conventions it follows.
#pragma once

#include <optional>
#include <string>
#include <vector>

#include "format/file/source.h"
#include "format/foreign/llmc/files.h"

namespace ckpt::foreign {

enum class Convention {
  own,   // `ckpt train`: a tensor a parameter, matrices as [out, in]
  llmc,  // layers stacked, the vocabulary padded
  hf,    // the blocks' matrices as [in, out]
};

// Where a parameter lies in the source.
struct Gpt2Parameter {
  std::string name;  // as in Hugging Face's GPT2Model
  Shape shape;       // matrices as [out, in]
  std::size_t storage = 0;
  std::size_t values = 0;  // the storage of its most exact values: llm.c's master weights, or else itself
  std::uint64_t first_element = 0;
  bool transposed = false;

  // Whether Hugging Face keeps it as [in, out].
  [[nodiscard]] bool is_conv1d() const { return name.starts_with("h.") && shape.size() == 2; }
};

struct FoundGpt2 {
  Convention convention;
  LlmcSizes sizes;
  std::vector<Gpt2Parameter> parameters;  // in model order
};

// The conventions that the metadata of our trainer or of llm.c declare.
[[nodiscard]] std::optional<Convention> declared_convention(const Manifest& manifest);

// Unsupported unless it is a GPT-2 that computes what ours does; PlanMismatch if a tensor is not as its sizes say.
[[nodiscard]] Result<FoundGpt2> find_gpt2(const Source& source);

// The "model" entry of our trainer's metadata.
[[nodiscard]] Value own_gpt2_metadata(const LlmcSizes& sizes);

// The config.json with which transformers computes the same.
[[nodiscard]] std::string hf_gpt2_config(const LlmcSizes& sizes, DType dtype);

}  // namespace ckpt::foreign
