// The language models that the trainer computes: their sizes, and the names and shapes of their tensors.
#pragma once

#include <array>
#include <cstdint>
#include <optional>
#include <string>
#include <vector>

#include "format/base/result.h"
#include "format/base/value.h"
#include "format/layout/plan.h"
#include "trainer/kernels/norm.h"
#include "trainer/kernels/rotary_scaling.h"

namespace ckpt {

enum class Arch : std::uint8_t {
  gpt2,   // learned positions, GELU, biases
  llama,  // rotary positions, SwiGLU, no biases
  qwen2,  // a Llama whose queries, keys and values have biases
  qwen3,  // a Llama with an RMS norm on each head's queries and keys
};
// They are also transformers' model types and llama.cpp's architectures.
inline constexpr std::array<const char*, 4> kArchNames{"gpt2", "llama", "qwen2", "qwen3"};
inline constexpr const char* kKnownArchs = "; only gpt2, llama, qwen2 and qwen3 are";

[[nodiscard]] std::optional<Arch> find_arch(const Value& name);
[[nodiscard]] const char* arch_name(Arch arch);
// As it stands in a sentence.
[[nodiscard]] const char* arch_title(Arch arch);

inline constexpr std::array<const char*, 4> kNormNames{"layer", "rms", "group", "batch"};

struct ModelConfig {
  std::uint64_t layers = 0, heads = 0, channels = 0, context = 0, vocab = 0;
  Arch arch = Arch::gpt2;
  NormKind norm = arch == Arch::gpt2 ? NormKind::layer : NormKind::rms;
  std::uint64_t norm_groups = 1;  // more only for group norm
  double norm_eps = 1e-5;
  std::uint64_t kv_heads = heads;
  std::uint64_t head_size = heads != 0 ? channels / heads : 0;
  std::uint64_t hidden = 4 * channels;  // the width of the MLP
  double rope_theta = 10000;
  bool tied = true;  // whether the head is the token table
  std::optional<RotaryScaling> rope_scaling;

  [[nodiscard]] bool is_llama_like() const { return arch != Arch::gpt2; }
  [[nodiscard]] bool has_qkv_bias() const { return arch == Arch::gpt2 || arch == Arch::qwen2; }
  [[nodiscard]] bool has_head_norms() const { return arch == Arch::qwen3; }

  [[nodiscard]] std::uint64_t query_width() const { return heads * head_size; }
  [[nodiscard]] std::uint64_t key_width() const { return kv_heads * head_size; }
  [[nodiscard]] std::uint64_t qkv_width() const { return query_width() + 2 * key_width(); }

  bool operator==(const ModelConfig&) const = default;
};

// BadUsage, in the words of the trainer's flags. No size of a configuration that passes overflows, and all that takes
// a ModelConfig expects one that passes.
[[nodiscard]] Status check_config(const ModelConfig& config);

// BadUsage if sequences of this length are beyond that context.
[[nodiscard]] Status check_seq(std::uint64_t seq, std::uint64_t context);

// The "model" entry of the trainer's metadata, and back.
[[nodiscard]] Value config_value(const ModelConfig& config);
[[nodiscard]] Result<ModelConfig> config_from(const Value& value);

// With the keys that transformers has for it, but for its type.
[[nodiscard]] Value::Map scaling_value(const RotaryScaling& scaling);
// A number that is missing makes it one that check_config refuses.
[[nodiscard]] RotaryScaling scaling_from(const Value& value);

inline constexpr const char* kHeadName = "lm_head.weight";

struct ModelTensor {
  enum class Kind : std::uint8_t {
    matrix,
    output_matrix,  // one whose product joins the residual stream
    scale,
    bias,
    running_mean,
    running_variance,
  };

  std::string name;  // as in Hugging Face's GPT2Model or LlamaForCausalLM
  Shape shape;       // matrices as [out, in]
  Kind kind;

  [[nodiscard]] bool is_buffer() const { return kind >= Kind::running_mean; }
};

// In model order, so the token table is first. A tied head is not listed.
[[nodiscard]] std::vector<ModelTensor> model_tensors(const ModelConfig& config);

}  // namespace ckpt
