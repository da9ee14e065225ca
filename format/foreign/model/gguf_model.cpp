#include "format/foreign/model/gguf_model.h"

#include <charconv>
#include <cstring>

#include "format/foreign/core/values.h"
#include "format/foreign/gguf.h"
#include "format/foreign/model/config_reader.h"
#include "format/layout/checked.h"
#include "format/layout/floats.h"

namespace ckpt::foreign {
namespace {

constexpr const char* kWhere = "the GGUF metadata";
constexpr std::size_t kBlockValues = 32;

// GGUF has 1e-5 as an f32. Its shortest decimal is the number that the model's author wrote.
double as_written(double number) {
  const std::string text = fmt::format("{}", static_cast<float>(number));
  std::from_chars(text.data(), text.data() + text.size(), number);
  return number;
}

void read_rope(ConfigReader& reader, ModelConfig& config) {
  config.rope_theta = as_written(reader.number("rope.freq_base", 10000.0));
  reader.only("rope.dimension_count", {config.head_size});
  // Linear scaling by 1, or by the 0 that stands for no factor, changes nothing.
  reader.only("rope.scaling.type", {"none", "linear"});
  for (const char* factor : {"rope.scaling.factor", "rope.scale_linear"}) reader.only(factor, {1.0, 0.0});
  reader.only("rope.scaling.attn_factor", {1.0});
}

// The list of llama.cpp's options only grows, so one that we do not know must be switched off.
void refuse_other_keys(ConfigReader& reader, const Value::Map& metadata, const std::string& prefix) {
  for (const char* harmless :
       {"vocab_size", "tensor_data_layout", "rope.scaling.original_context_length", "rope.scaling.finetuned"}) {
    reader.get(harmless);
  }
  for (const Value::Pair& pair : metadata) {
    const std::string key = key_text(pair.key);
    if (!key.starts_with(prefix) || reader.was_read(key) || pair.value == false || pair.value.number() == 0.0) continue;
    reader.refuse(not_implemented(kWhere, key, pair.value, ""));
  }
}

// A block is an f16 scale and then 32 integers: a signed byte each, or with 8 added in the low and then high nibbles.
void decode_blocks(const BlockType& type, std::span<const std::byte> blocks, std::span<float> out) {
  const bool nibbles = type.name == "Q4_0";
  for (; !out.empty(); out = out.subspan(kBlockValues), blocks = blocks.subspan(type.bytes)) {
    float stored_scale = 0;
    to_f32(DType::f16, blocks.first(2), {&stored_scale, 1});
    const float scale = stored_scale;
    // Copies that cannot overlap the output let the compiler use vectors.
    std::array<std::int8_t, kBlockValues> integers;
    if (nibbles) {
      for (std::size_t i = 0; i < kBlockValues / 2; ++i) {
        const int both = std::to_integer<int>(blocks[2 + i]);
        integers[i] = static_cast<std::int8_t>((both & 15) - 8);
        integers[i + kBlockValues / 2] = static_cast<std::int8_t>((both >> 4) - 8);
      }
    } else {
      std::memcpy(integers.data(), &blocks[2], kBlockValues);
    }
    for (std::size_t i = 0; i < kBlockValues; ++i) out[i] = scale * static_cast<float>(integers[i]);
  }
}

class DecodedSource final : public Source {
 public:
  DecodedSource(std::shared_ptr<const Catalog> catalog, const Source& source, GgufStorages storages)
      : Source(std::move(catalog), source.path()), source_(source), storages_(std::move(storages)) {}

  [[nodiscard]] std::string_view format() const override { return source_.format(); }

  [[nodiscard]] Status read(const Piece& piece, std::span<std::byte> out) const override {
    // The first fields are the storages' data, so no moment is found here.
    const auto decoded = storages_.find(piece.field);
    if (decoded == storages_.end()) return read_range(source_, piece.field, piece.start, out);
    const std::uint64_t first = piece.start / sizeof(float);
    const std::uint64_t end = first + out.size() / sizeof(float);
    const std::uint64_t head_rows = decoded->second;
    if (head_rows == 0) {
      const std::vector<float> values = CKPT_TRY(stored_values(piece.field, first, end));
      std::memcpy(out.data(), values.data(), out.size());
      return {};
    }
    const std::uint64_t cols = catalog().storage_of(piece.field).shape.back();
    const std::uint64_t head = head_rows * cols;
    const std::uint64_t start = first / head * head;
    const std::vector<float> heads = CKPT_TRY(stored_values(piece.field, start, units_in(end, head) * head));
    for (std::uint64_t at = first, count = 0; at < end; at += count) {
      // Our rows i and i + head_rows / 2 are its rows 2 i and 2 i + 1.
      const std::uint64_t row = at % head / cols;
      const std::uint64_t stored_row = row % (head_rows / 2) * 2 + row / (head_rows / 2);
      count = std::min(cols - at % cols, end - at);
      std::memcpy(&out[(at - first) * sizeof(float)], &heads[at / head * head - start + stored_row * cols + at % cols],
                  count * sizeof(float));
    }
    return {};
  }

 private:
  // Both ends lie between blocks, as those of every piece and every row do.
  [[nodiscard]] Result<std::vector<float>> stored_values(std::size_t field, std::uint64_t first,
                                                         std::uint64_t end) const {
    const Storage& storage = source_.catalog().storage_of(field);
    const BlockType* block = find_block_type(storage.block_type);
    const auto bytes_in = [&](std::uint64_t values) {
      return block != nullptr ? values / block->values * block->bytes : values * dtype_width(storage.dtype);
    };
    std::vector<std::byte> bytes(bytes_in(end - first));
    CKPT_TRY(read_range(source_, field, bytes_in(first), bytes));
    std::vector<float> values(end - first);
    block != nullptr ? decode_blocks(*block, bytes, values) : to_f32(storage.dtype, bytes, values);
    return values;
  }

  const Source& source_;
  GgufStorages storages_;
};

}  // namespace

Result<ModelConfig> read_gguf_config(const Catalog& catalog) {
  const Value& metadata = catalog.manifest().metadata;
  const Value& arch = metadata[kGgufArchitectureKey];
  const bool llama = arch == "llama";
  if (!llama && arch != "gpt2") return not_implemented(kWhere, kGgufArchitectureKey, arch, "; only gpt2 and llama are");
  if (metadata["split.count"].count() > 1U) {
    return not_implemented(kWhere, "split.count", metadata["split.count"],
                           ". Join the parts: llama-gguf-split --merge");
  }
  const std::string prefix = key_text(arch) + '.';
  ConfigReader reader(metadata, kWhere, prefix);
  ModelConfig config{.layers = reader.size("block_count"),
                     .heads = reader.size("attention.head_count"),
                     .channels = reader.size("embedding_length"),
                     .context = reader.size("context_length"),
                     .arch = llama ? Arch::llama : Arch::gpt2};
  const std::optional<std::size_t> table = catalog.find("token_embd.weight");
  if (!table || catalog.plan()[*table].shape.empty()) {
    return fail(Code::PlanMismatch, "the model lacks the matrix token_embd.weight.");
  }
  config.vocab = catalog.plan()[*table].shape.front();
  config.tied = !catalog.find("output.weight");
  config.hidden = reader.size("feed_forward_length");
  config.kv_heads = reader.size("attention.head_count_kv", config.heads);
  config.head_size = reader.size("attention.key_length", config.head_size);
  config.norm_eps =
      as_written(reader.number(llama ? "attention.layer_norm_rms_epsilon" : "attention.layer_norm_epsilon"));
  reader.only("attention.value_length", {config.head_size});
  reader.only("attention.causal", {true});
  if (llama) read_rope(reader, config);
  refuse_other_keys(reader, *metadata.as<Value::Map>(), prefix);
  if (catalog.find("rope_freqs.weight")) {
    reader.refuse(fail(Code::Unsupported, "rope_freqs.weight scales the rotary positions, which is not implemented."));
  }
  return reader.finish(config);
}

std::string gguf_name(Arch arch, std::string_view name) {
  static const std::map<std::string_view, std::string_view> modules{{"lm_head", "output"},
                                                                    {"wte", "token_embd"},
                                                                    {"wpe", "position_embd"},
                                                                    {"ln_1", "attn_norm"},
                                                                    {"attn.c_attn", "attn_qkv"},
                                                                    {"attn.c_proj", "attn_output"},
                                                                    {"ln_2", "ffn_norm"},
                                                                    {"mlp.c_fc", "ffn_up"},
                                                                    {"mlp.c_proj", "ffn_down"},
                                                                    {"ln_f", "output_norm"},
                                                                    {"model.embed_tokens", "token_embd"},
                                                                    {"input_layernorm", "attn_norm"},
                                                                    {"self_attn.q_proj", "attn_q"},
                                                                    {"self_attn.k_proj", "attn_k"},
                                                                    {"self_attn.v_proj", "attn_v"},
                                                                    {"self_attn.o_proj", "attn_output"},
                                                                    {"post_attention_layernorm", "ffn_norm"},
                                                                    {"mlp.gate_proj", "ffn_gate"},
                                                                    {"mlp.up_proj", "ffn_up"},
                                                                    {"mlp.down_proj", "ffn_down"},
                                                                    {"model.norm", "output_norm"}};
  std::string block;
  if (const std::string_view layers = arch == Arch::llama ? "model.layers." : "h."; name.starts_with(layers)) {
    const std::size_t end = name.find('.', layers.size()) + 1;
    block = fmt::format("blk.{}", name.substr(layers.size(), end - layers.size()));
    name.remove_prefix(end);
  }
  const std::size_t dot = name.rfind('.');
  return fmt::format("{}{}{}", block, modules.at(name.substr(0, dot)), name.substr(dot));
}

Status check_decodable(const Storage& storage) {
  const std::string& type = storage.block_type;
  if (type.empty()) return {};
  if (type != "Q8_0" && type != "Q4_0") {
    return about(storage.name, fail(Code::Unsupported,
                                    "{} is quantised as {}, which is not implemented. Use a file in F32, F16, BF16, "
                                    "Q8_0 or Q4_0 throughout.",
                                    storage.name, type));
  }
  if (!storage.shape.empty() && storage.shape.back() % find_block_type(type)->bytes == 0) return {};
  return about(storage.name, fail(Code::MalformedFile, "the rows of {} are not whole {} blocks.", storage.name, type));
}

Result<std::unique_ptr<Source>> decode_gguf(const Source& source, GgufStorages storages) {
  Manifest manifest = source.catalog().manifest();
  for (const auto& each : storages) {
    Storage& storage = manifest.plan[each.first];
    storage.shape = value_shape(storage);
    storage.dtype = DType::f32;
    storage.block_type.clear();
  }
  std::shared_ptr<const Catalog> catalog = CKPT_TRY(Catalog::make(std::move(manifest)));
  return std::make_unique<DecodedSource>(std::move(catalog), source, std::move(storages));
}

}  // namespace ckpt::foreign
