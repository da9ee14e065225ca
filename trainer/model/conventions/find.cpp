#include "trainer/model/conventions/find.h"

#include <algorithm>
#include <set>

#include "format/base/value_access.h"
#include "format/foreign/llmc/files.h"
#include "format/layout/checked.h"
#include "format/layout/floats.h"
#include "format/view/blocks.h"
#include "format/view/cast.h"
#include "trainer/model/conventions/gguf_model.h"
#include "trainer/model/conventions/hf_config.h"

namespace ckpt {
namespace {

using foreign::LlmcSizes;
using foreign::LlmcTensor;

Result<ModelConfig> read_llmc_config(const Value& metadata) {
  const std::optional<LlmcSizes> sizes = LlmcSizes::from(metadata);
  if (!sizes || sizes->padded_vocab < sizes->vocab)
    return fail(Code::MalformedFile, "the model's sizes are impossible.");
  return config_from(config_value({sizes->layers, sizes->heads, sizes->channels, sizes->context, sizes->vocab}));
}

Result<ModelConfig> read_config(const Source& source, Origin origin) {
  const Value& metadata = source.catalog().manifest().metadata;
  if (origin == Origin::trainer) return config_from(metadata["model"]);
  if (origin == Origin::llmc) return read_llmc_config(metadata);
  if (origin == Origin::gguf) return read_gguf_config(source);
  if (const std::optional<std::string> text = CKPT_TRY(read_side_file(source, kHfConfigName))) {
    return read_hf_config(*text);
  }
  return fail(Code::Unsupported,
              "this is not a model of `ckpt train`, of llm.c, in a GGUF file, or in a Hugging Face folder with its "
              "config.json.");
}

// Constants that old checkpoints of transformers hold, and that it ignores.
bool is_constant(std::string_view name) {
  return name.ends_with(".attn.bias") || name.ends_with(".attn.masked_bias") || name.ends_with("rotary_emb.inv_freq");
}

Result<bool> hold_the_same(const Source& source, std::size_t a, std::size_t b) {
  const Catalog& catalog = source.catalog();
  const auto type = [&](std::size_t index) {
    const Storage& storage = catalog.plan()[index];
    return std::tie(storage.dtype, storage.shape, storage.block_type);
  };
  if (type(a) != type(b)) return false;
  std::vector<std::byte> left, right;
  for (std::uint64_t start = 0; start < catalog.field(a).bytes && left == right; start += kPieceBytes) {
    left.resize(std::min<std::uint64_t>(kPieceBytes, catalog.field(a).bytes - start));
    right.resize(left.size());
    CKPT_TRY(read_range(source, a, start, left));
    CKPT_TRY(read_range(source, b, start, right));
  }
  return left == right;
}

class Finder {
 public:
  Finder(const Source& source, Origin origin, const ModelConfig& config)
      : source_(source), catalog_(source.catalog()), fields_(field_views(source)), model_{origin, config} {}

  Result<FoundModel> find() && {
    CKPT_TRY(settle_head());
    for (const ModelTensor& tensor : model_tensors(model_.config)) {
      FoundTensor found{tensor};
      CKPT_TRY(follows(Origin::llmc) ? locate_in_stack(found) : locate(found));
      model_.tensors.push_back(std::move(found));
    }
    CKPT_TRY(account_for_the_rest());
    return std::move(model_);
  }

 private:
  [[nodiscard]] bool follows(Origin origin) const { return model_.origin == origin; }
  [[nodiscard]] bool is_llama() const { return model_.config.is_llama_like(); }
  [[nodiscard]] const char* table_name() const { return is_llama() ? "model.embed_tokens.weight" : "wte.weight"; }

  // transformers saves a model with the prefix of its body if it has a head, and without if not.
  [[nodiscard]] std::string stored_name(const std::string& name) const {
    if (follows(Origin::gguf)) return gguf_name(model_.config.arch, name);
    std::string other = is_llama() ? name.substr(name.find('.') + 1) : dotted("transformer", name);
    if (!catalog_.find(name) && name != kHeadName && catalog_.find(other)) return other;
    // Of two tied names a file may have kept either.
    const bool head_instead = model_.config.tied && name == table_name() && !catalog_.find(name);
    return head_instead && catalog_.find(kHeadName) ? kHeadName : name;
  }

  // A head that is stored beside the token table is tied exactly if it is a copy. So transformers decides for a model
  // that says it is tied, and llama.cpp's converter used to store such a copy for GPT-2.
  Status settle_head() {
    if (!follows(Origin::gguf) && !(follows(Origin::hf) && model_.config.tied)) return {};
    const std::optional<std::size_t> head = catalog_.find(stored_name(kHeadName));
    const std::optional<std::size_t> table = catalog_.find(stored_name(table_name()));
    if (!head || !table || head == table) return {};
    model_.config.tied = CKPT_TRY(hold_the_same(source_, *head, *table));
    if (model_.config.tied) model_.spare.push_back(*head);
    return {};
  }

  template <class Derive>
  void take_views(FoundTensor& tensor, const Derive& derive) const {
    for (const FieldKind kind : kFieldKinds) {
      const auto field = catalog_.layout().find(kind == FieldKind::data ? tensor.values : tensor.storage, kind);
      if (field) tensor.views[kind] = derive(fields_[*field]);
    }
  }

  Status locate(FoundTensor& tensor) const {
    const bool transposed = follows(Origin::hf) && tensor.is_conv1d();
    Shape stored = tensor.shape;
    if (transposed) std::ranges::reverse(stored);
    tensor.storage = tensor.values = CKPT_TRY(storage_of(stored_name(tensor.name), stored));
    take_views(tensor, [&](const View& field) { return transposed ? permute(field, {1, 0}) : field; });
    if (!follows(Origin::gguf)) return {};
    const Storage& storage = catalog_.plan()[tensor.storage];
    View& data = tensor.views.data;
    data = storage.block_type.empty() ? cast(data, DType::f32, storage.name) : CKPT_TRY(dequantize(storage, data));
    if (model_.config.arch == Arch::llama &&
        (tensor.name.ends_with("q_proj.weight") || tensor.name.ends_with("k_proj.weight"))) {
      data = with_rotary_halves(data, model_.config.head_size);
    }
    return {};
  }

  Status locate_in_stack(FoundTensor& tensor) const {
    const std::vector<LlmcTensor> stacks = foreign::llmc_tensors(LlmcSizes::from(catalog_.manifest().metadata).value());
    const LlmcTensor& stack =
        *std::ranges::find_if(stacks, [&](const LlmcTensor& each) { return tensor.name.ends_with(each.parameter); });
    tensor.storage = tensor.values = CKPT_TRY(storage_of(stack.name, stack.shape));
    const std::string master = dotted(stack.name, foreign::kLlmcMasterSlot);
    if (catalog_.find(master)) tensor.values = CKPT_TRY(storage_of(master, stack.shape));
    const auto layer =
        static_cast<std::uint64_t>(std::ranges::count(model_.tensors, tensor.storage, &FoundTensor::storage));
    const std::uint64_t count = Size::product(tensor.shape).saturated();
    take_views(tensor, [&](const View& field) {
      return reshape(box(reshape(field, {field.elements()}), {layer * count}, {count}), tensor.shape);
    });
    return {};
  }

  [[nodiscard]] Result<std::size_t> storage_of(const std::string& name, const Shape& shape) const {
    const std::optional<std::size_t> index = catalog_.find(name);
    if (!index) return about(name, fail(Code::PlanMismatch, "the model lacks {}.", name));
    const Storage& storage = catalog_.plan()[*index];
    const bool blocks = follows(Origin::gguf) && !storage.block_type.empty();
    if (value_shape(storage) == shape && (blocks || converts_to_f32(storage.dtype))) return *index;
    return about(name, fail(Code::PlanMismatch, "{} is {} {}, but this model needs floats of shape {}.", name,
                            blocks ? storage.block_type : dtype_name(storage.dtype), shape_text(value_shape(storage)),
                            shape_text(shape)));
  }

  Status account_for_the_rest() {
    std::set<std::size_t> known(model_.spare.begin(), model_.spare.end());
    for (const FoundTensor& tensor : model_.tensors) known.insert(tensor.storage);
    std::vector<std::string> extra;
    for (std::size_t index = 0; index < catalog_.plan().size(); ++index) {
      const Storage& storage = catalog_.plan()[index];
      if (is_constant(storage.name) || (follows(Origin::gguf) && storage.name == kGgufScalingName)) {
        model_.spare.push_back(index);
      } else if (storage.role != Role::state && !known.contains(index)) {
        extra.push_back(storage.name);
      }
    }
    if (extra.empty()) return {};
    return about(extra.front(),
                 fail(Code::Unsupported,
                      "the model has weights that a plain {} would not use: {}. If they do not matter, remove them "
                      "with `ckpt edit`.",
                      arch_title(model_.config.arch), some_of(extra)));
  }

  const Source& source_;
  const Catalog& catalog_;
  std::vector<View> fields_;
  FoundModel model_;
};

}  // namespace

Result<FoundModel> find_model(const Source& source) {
  const Origin declared = origin_of(source.catalog().manifest());
  const Origin origin = has_own_conventions(declared) ? declared : Origin::hf;
  const ModelConfig config = CKPT_TRY(at(source.path(), read_config(source, origin)));
  return at(source.path(), Finder(source, origin, config).find());
}

}  // namespace ckpt
