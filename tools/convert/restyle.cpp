#include "tools/convert/restyle.h"

#include <algorithm>
#include <map>
#include <set>

#include "format/base/value_access.h"
#include "format/file/pairing.h"
#include "format/foreign/common/contents.h"
#include "format/foreign/llmc/files.h"
#include "format/view/cast.h"
#include "trainer/model/conventions/hf_config.h"

namespace ckpt {
namespace {

using foreign::LlmcSizes;
using foreign::LlmcTensor;

struct Restyler {
  Restyler(const Source& original, const FoundModel& found) : source(original), model(found) {
    manifest.step = source.catalog().manifest().step;
  }

  void add(Storage storage, StorageViews fields) {
    manifest.plan.push_back(std::move(storage));
    views.push_back(std::move(fields));
  }

  // Adds the files as attachments, and all else that is not the model's.
  Result<Restyled> finish(const SideFiles& files = {}) && {
    std::set<std::size_t> used(model.spare.begin(), model.spare.end());
    for (const FoundTensor& parameter : model.tensors) used.insert({parameter.storage, parameter.values});
    const std::vector<View> fields = field_views(source);
    std::vector<std::string> dropped;
    for (std::size_t index = 0; index < source.catalog().plan().size(); ++index) {
      const Storage& storage = source.catalog().plan()[index];
      if (used.contains(index) || files.contains(storage.name)) continue;
      storage.slot ? dropped.push_back(storage.name) : add(storage, {fields[index]});
    }
    for (const auto& [name, text] : files) {
      add({.name = name, .role = Role::state, .dtype = DType::u8, .shape = {text.size()}, .attachment = true},
          {constant_view(text, DType::u8, {text.size()})});
    }
    if (!dropped.empty()) losses.push_back("the tensors " + some_of(dropped));
    auto restyled = std::make_unique<ViewSource>(CKPT_TRY(Catalog::make(std::move(manifest))), std::move(views),
                                                 source.path(), "model");
    return Restyled{std::move(restyled), std::move(losses)};
  }

  const Source& source;
  const FoundModel& model;
  Manifest manifest;
  std::vector<StorageViews> views;
  std::vector<std::string> losses;
};

// The same groups, for storages that `names` has renamed or split.
std::vector<Optimizer> renamed_optimizers(const Catalog& catalog,
                                          const std::multimap<std::size_t, std::string>& names) {
  std::vector<Optimizer> optimizers = catalog.manifest().optimizers;
  for (Optimizer& optimizer : optimizers) {
    for (Group& group : optimizer.groups) {
      for (const Member& member : std::exchange(group.members, {})) {
        const auto [first, end] = names.equal_range(catalog.find(member.name).value_or(catalog.plan().size()));
        for (auto name = first; name != end; ++name) group.members.push_back({name->second, member.state});
      }
    }
  }
  return optimizers;
}

// One of llm.c's tensors from its layers. What they lack, such as the padding rows, is zero.
Result<View> stack_layers(const FoundModel& model, const LlmcTensor& tensor, FieldKind kind, DType dtype) {
  std::vector<View> layers;
  for (FoundTensor layer : model.tensors) {
    if (!layer.name.ends_with(tensor.parameter)) continue;
    const View& view = layer.views[kind];
    if (view.dtype == DType::f64) return fail(Code::Unsupported, "llm.c cannot hold {}: it is f64.", layer.name);
    layers.push_back(cast(reshape(view, layer.shape), dtype, layer.name));
  }
  return box(tensor.stacked ? stack(std::move(layers)) : layers.front(), Shape(tensor.shape.size()), tensor.shape);
}

Result<LlmcSizes> llmc_sizes(const ModelConfig& config) {
  constexpr std::uint64_t kVocabularyMultiple = 128;  // llm.c's kernels need it
  const ModelConfig plain{config.layers, config.heads, config.channels, config.context, config.vocab};
  const std::string other = config.arch != plain.arch ? say("the {} architecture", arch_title(config.arch))
                            : config.norm != plain.norm
                                ? say("{} norm", kNormNames.at(static_cast<std::size_t>(config.norm)))
                            : config.hidden != plain.hidden     ? say("an MLP of width {}", config.hidden)
                            : config.norm_eps != plain.norm_eps ? say("the norm epsilon {}", config.norm_eps)
                            : config.tied != plain.tied         ? "an untied head"
                                                                : "";
  if (!other.empty())
    return fail(Code::Unsupported, "llm.c computes only the plain GPT-2, and this model has {}.", other);
  return LlmcSizes{config.context, config.vocab,    config.layers,
                   config.heads,   config.channels, units_in(config.vocab, kVocabularyMultiple) * kVocabularyMultiple};
}

// transformers loads every weight as the one dtype that config.json names.
DType common_dtype(const Plan& plan) {
  const auto differs = [&](const Storage& storage) { return storage.dtype != plan.front().dtype; };
  return std::ranges::any_of(plan, differs) ? DType::f32 : plan.front().dtype;
}

Value what_llmc_lacks(const Catalog& catalog) {
  Value::List groups;
  for (const Optimizer& optimizer : catalog.manifest().optimizers) {
    for (const Group& group : optimizer.groups) {
      Value::List names;
      for (const Member& member : group.members) names.emplace_back(member.name);
      Value::Map options = group.options;
      set(options, "param_names", std::move(names));
      groups.emplace_back(std::move(options));
    }
  }
  Value notes = foreign::contents_of(catalog).notes;
  if (groups.empty() && notes.is_null()) return {};
  return Value::Map{{"param_groups", std::move(groups)}, {"metadata", std::move(notes)}};
}

// How programs that share our names for a model's parts still differ.
struct Spelling {
  bool body_prefix = true;  // "transformer." or "model.", which a model without a head lacks
  bool conv1d = true;       // GPT-2's matrices are [in, out]

  [[nodiscard]] std::string name_of(const FoundModel& model, const std::string& name) const {
    if (name == kHeadName) return name;
    if (model.config.arch == Arch::gpt2) return dotted(body_prefix ? "transformer" : "", name);
    return body_prefix ? name : name.substr(name.find('.') + 1);
  }
};

Restyler respell(const Source& source, const FoundModel& model, Spelling spelling) {
  const Catalog& catalog = source.catalog();
  Restyler restyler(source, model);
  std::multimap<std::size_t, std::string> names;
  for (FoundTensor parameter : model.tensors) {
    const Storage& stored = catalog.plan()[parameter.storage];
    for (const FieldKind kind : kFieldKinds) {
      View& view = parameter.views[kind];
      if (spelling.conv1d && parameter.is_conv1d() && !view.parts.empty()) view = permute(view, {1, 0});
    }
    Storage storage{.name = spelling.name_of(model, parameter.name),
                    .role = stored.role == Role::trainable ? Role::trainable : Role::frozen,
                    .dtype = parameter.views.data.dtype,
                    .shape = parameter.views.data.shape,
                    .step = stored.step};
    names.emplace(parameter.storage, storage.name);
    restyler.add(std::move(storage), std::move(parameter.views));
  }
  restyler.manifest.optimizers = renamed_optimizers(catalog, names);
  if (has_own_conventions(model.origin)) restyler.manifest.metadata = catalog.manifest().metadata;
  return restyler;
}

std::size_t count_fitting(const Plan& plan, const Shapes& wanted) {
  return std::ranges::count_if(plan, [&](const Storage& storage) {
    return std::ranges::any_of(names_of(storage), [&](const std::string& name) {
      const auto found = wanted.find(unwrapped(name));
      return !storage.attachment && found != wanted.end() && found->second == storage.shape;
    });
  });
}

}  // namespace

Shapes shapes_of(const Catalog& catalog) {
  Shapes shapes;
  for (const Storage& storage : catalog.plan()) {
    for (const std::string& name : names_of(storage)) shapes[name] = storage.shape;
  }
  return shapes;
}

std::unique_ptr<Source> translate(const Source& source, const Shapes& wanted) {
  Shapes bare;
  for (const auto& [name, shape] : wanted) bare[unwrapped(name)] = shape;
  std::size_t most = count_fitting(source.catalog().plan(), bare);
  const Result<FoundModel> model = find_model(source);
  if (!model) return nullptr;
  std::optional<Restyler> best;
  for (const Spelling spelling : {Spelling{true, true}, {false, true}, {true, false}, {false, false}}) {
    Restyler restyler = respell(source, *model, spelling);
    const std::size_t fitting = count_fitting(restyler.manifest.plan, bare);
    if (fitting <= most) continue;
    most = fitting;
    best.emplace(std::move(restyler));
  }
  if (!best) return nullptr;
  if (model->config.tied && bare.contains(kHeadName)) best->manifest.plan.front().aliases = {kHeadName};
  Result<Restyled> restyled = std::move(*best).finish();
  return restyled ? std::move(restyled->source) : nullptr;
}

Result<Restyled> restyle_as_hf(const Source& source, const FoundModel& model) {
  Restyler restyler = respell(source, model, {});
  // The sizes alone are in config.json.
  Value& metadata = restyler.manifest.metadata;
  if (model.origin == Origin::llmc && metadata.as<Value::Map>()->size() <= foreign::kLlmcSizeKeys.size()) metadata = {};
  SideFiles files = CKPT_TRY(read_side_files(source));
  const bool is_new_qwen2 = model.config.arch == Arch::qwen2 && !files.contains(kHfConfigName);
  const Value tokenizer = is_new_qwen2 ? CKPT_TRY(side_json(files, "tokenizer.json")) : Value();
  files = CKPT_TRY(hf_side_files(model.config, common_dtype(restyler.manifest.plan), std::move(files)));
  Restyled restyled = CKPT_TRY(std::move(restyler).finish(files));
  if (!tokenizer.is_null() && tokenizer["normalizer"]["type"] != "NFC") {
    restyled.model_loss =
        "how the tokenizer cuts words, unless PreTrainedTokenizerFast loads it: the AutoTokenizer of transformers 5 "
        "gives every Qwen2 the rules of Qwen's";
  }
  return restyled;
}

Result<Restyled> restyle_as_llmc(const Source& source, const FoundModel& model) {
  const LlmcSizes sizes = CKPT_TRY(llmc_sizes(model.config));
  const Catalog& catalog = source.catalog();
  Restyler restyler(source, model);
  const std::optional<std::uint64_t> step = catalog.manifest().step;
  const bool has_moments = !catalog.layout().moment_fields().empty();
  bool all_bf16 = true;
  std::vector<std::string> out_of_step;
  for (const FoundTensor& parameter : model.tensors) {
    const Storage& storage = catalog.plan()[parameter.storage];
    all_bf16 = all_bf16 && storage.dtype == DType::bf16;
    if (has_moments && (storage.role != Role::trainable || storage.step != step)) out_of_step.push_back(storage.name);
  }
  if (!out_of_step.empty()) restyler.losses.push_back("the own steps, or absent state, of " + some_of(out_of_step));
  if (has_moments && step.value_or(0) > 0) {
    restyler.losses.emplace_back("the position in the data: llm.c would read it again from its start, unshuffled");
  }

  for (const LlmcTensor& tensor : foreign::llmc_tensors(sizes)) {
    const DType dtype = all_bf16 ? DType::bf16 : DType::f32;
    StorageViews views;
    for (const FieldKind kind : kFieldKinds) {
      views[kind] = CKPT_TRY(stack_layers(model, tensor, kind, kind == FieldKind::data ? dtype : DType::f32));
    }
    const Role role = has_moments ? Role::trainable : Role::frozen;
    restyler.add({.name = tensor.name, .role = role, .dtype = dtype, .shape = tensor.shape}, std::move(views));
  }
  Value::Map metadata = sizes.metadata();
  metadata.push_back({"source", what_llmc_lacks(catalog)});
  restyler.manifest.metadata = std::move(metadata);
  return std::move(restyler).finish();
}

}  // namespace ckpt
