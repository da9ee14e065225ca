#include "format/foreign/torch/adopt_again.h"

#include <unordered_map>

#include "format/base/value_access.h"
#include "format/foreign/torch/load.h"
#include "format/foreign/torch/optimizer.h"
#include "format/foreign/torch/write.h"
#include "format/optimizer/table.h"
#include "format/view/cast.h"
#include "format/view/fields.h"

namespace ckpt::foreign {
namespace {

// A source whose storages have no moments, each with its view.
struct Unpaired {
  Manifest manifest;
  std::vector<View> views;
};

// A moment or a step of a weight as a tensor of its own, as PyTorch had it.
View state_tensor(const Storage& weight, const Value::Tagged& tagged, const View& field) {
  if (tagged.tag != "step") return cast(field, weight.moment_dtype.value_or(DType::f32), weight.name);
  const auto step = static_cast<double>(weight.step.value_or(0));
  const bool wide = item(&tagged.items, 1) == "f64" || step > 0x1p24;
  return cast(constant_view({reinterpret_cast<const char*>(&step), sizeof step}, DType::f64, {}),
              wide ? DType::f64 : DType::f32, weight.name);
}

// The tree's optimizers are state dicts again, and every tensor of their state is a slot.
Unpaired unpair(const Source& source, Value metadata) {
  const Catalog& catalog = source.catalog();
  const std::vector<View> fields = field_views(source);
  Unpaired plain{catalog.manifest(), {fields.begin(), fields.begin() + std::ssize(catalog.plan())}};
  plain.manifest.metadata = std::move(metadata);
  plain.manifest.optimizers.clear();
  for (Storage& storage : plain.manifest.plan) {
    if (storage.role == Role::trainable) storage.role = Role::frozen;
    storage.step.reset();
    storage.moment_dtype.reset();
  }
  expand_optimizers(catalog, plain.manifest.metadata);
  walk(plain.manifest.metadata, "", [&](Value& value, const std::string&) {
    const auto* object = value.as<Value::Tagged>();
    const auto* ref = object != nullptr ? item(&object->items, 0).as<Value::Ref>() : nullptr;
    const std::optional<std::size_t> index = ref != nullptr ? catalog.find(ref->name) : std::nullopt;
    const auto field = index ? catalog.layout().find(*index, field_kind_of(object->tag)) : std::nullopt;
    if (!field || (*field == *index && object->tag != "step")) return true;
    const Storage& weight = catalog.plan()[*index];
    const View& view = plain.views.emplace_back(state_tensor(weight, *object, fields[*field]));
    Storage own{.name = dotted(weight.name, object->tag),
                .role = Role::state,
                .dtype = view.dtype,
                .shape = view.shape,
                .slot = Slot()};
    if (*field != *index) own.stride_order = weight.stride_order;
    while (catalog.find(own.name)) own.name += '#';
    value = Value::Ref{plain.manifest.plan.emplace_back(std::move(own)).name};
    return false;
  });
  return plain;
}

// Makes the trees as if they had just been loaded, as far as they refer to `wanted` storages. Storage i is tensor i.
Status load_references(Import& import, const Unpaired& plain, const Homes& trees, bool (*wanted)(const Storage&)) {
  std::unordered_map<std::string_view, TensorId> ids;
  for (const Storage& storage : plain.manifest.plan) {
    const TensorId id = CKPT_TRY(import.store().add_tensor(plain.views[&storage - plain.manifest.plan.data()]));
    if (!wanted(storage)) continue;
    ids[storage.name] = id;
    for (const std::string& alias : storage.aliases) ids[alias] = id;
  }
  Status made;
  const auto load = [&](Value& value, const std::string&) {
    if (tensor_id(value) || item(tagged(value, "storage"), 0).count()) {
      made = fail(Code::InvalidValue, "its metadata has a tensor that is no storage. Convert the original again.");
    }
    const bool is_bare = tagged(value, "numpy.ndarray") == nullptr && &without_attributes(value) == &value;
    const Value::Ref* ref = is_bare ? reference_in(value) : nullptr;
    if (ref == nullptr || !ids.contains(ref->name)) return true;
    const TensorId id = ids[ref->name];
    const char* tag = value.as<Value::Ref>() != nullptr ? "tensor" : "parameter";
    value = Value::Tagged{tag, {id, plain.manifest.plan[id].requires_grad.value_or(false)}};
    return false;
  };
  for (const auto& home : trees) walk(*home.second, "", load);
  return made;
}

// A field's view is row-major, whatever the original was.
void restore_stride_orders(Import& import, const Plan& before) {
  for (std::size_t index = 0; index < import.manifest().plan.size(); ++index) {
    Storage& storage = import.storage(index);
    const FieldKind kind = storage.role == Role::trainable ? FieldKind::first_moment : FieldKind::data;
    storage.stride_order = before[import.binding(index)[kind]].stride_order;
  }
}

Result<AdoptedTree> adopted(FileSystem& fs, const std::shared_ptr<const Source>& source, Pairs pairs) {
  Import import(fs);
  Unpaired plain{import.keep(source).catalog().manifest(), field_views(*source)};
  CKPT_TRY(load_references(import, plain, {{"", &plain.manifest.metadata}}, [](const Storage&) { return true; }));
  Value::Map& metadata = *plain.manifest.metadata.as<Value::Map>();
  CKPT_TRY(adopt_checkpoint(import, take(metadata, kPythonTreeKey), Adopter::Naming::keys, {}, Origin::tree, pairs));
  for (Value::Pair& beside : metadata) {
    Adopter(import).adopt_rest(beside.value, key_text(beside.key));
    import.manifest().metadata.as<Value::Map>()->push_back(std::move(beside));
  }
  restore_stride_orders(import, plain.manifest.plan);
  std::vector<Binding> bindings(import.manifest().plan.size());
  for (std::size_t index = 0; index < bindings.size(); ++index) bindings[index] = import.binding(index);
  AdoptedTree tree;
  tree.source = CKPT_TRY(std::move(import).finish(std::string(source->format()), source->path(), false));
  for (const Field& field : tree.source->catalog().layout().fields()) {
    tree.origins.push_back(bindings[field.storage][field.kind]);
  }
  return tree;
}

// Whether two trees differ in nothing but their tensors' names and the order of their keys.
struct Likeness {
  const Catalog& ours;
  const Catalog& theirs;
  std::unordered_map<std::size_t, std::size_t> twins;  // their storage for each of ours, so that ties stay ties

  bool operator()(const Value& a, const Value& b) {
    if (a.variant().index() != b.variant().index()) return false;
    if (a.as<Value::Ref>() != nullptr) return same_tensor(a.as<Value::Ref>()->name, b.as<Value::Ref>()->name);
    if (parts_of(a) != nullptr) return std::ranges::equal(*parts_of(a), *parts_of(b), std::ref(*this));
    const auto* left = a.as<Value::Map>();
    const auto* right = b.as<Value::Map>();
    if (left == nullptr) return a == b;
    return left->size() == right->size() && std::ranges::all_of(*left, [&](const Value::Pair& pair) {
             auto twin = right->begin() + (&pair - left->data());
             if (twin->key != pair.key) twin = std::ranges::find(*right, pair.key, &Value::Pair::key);
             return twin != right->end() && (*this)(pair.value, twin->value);
           });
  }

  bool same_tensor(const std::string& a, const std::string& b) {
    const auto form = [](const Storage& storage) {
      return std::tuple(storage.dtype, storage.shape, storage.stride_order, storage.requires_grad.value_or(false));
    };
    const std::size_t left = ours.find(a).value();
    const std::size_t right = theirs.find(b).value();
    return twins.try_emplace(left, right).first->second == right &&
           form(ours.plan()[left]) == form(theirs.plan()[right]);
  }
};

Result<std::unique_ptr<Source>> without_slots(const Source& source, Unpaired plain) {
  for (Storage& storage : plain.manifest.plan) storage.slot.reset();
  std::vector<StorageViews> views;
  for (View& view : plain.views) views.push_back({std::move(view)});
  return std::make_unique<ViewSource>(CKPT_TRY(Catalog::make(std::move(plain.manifest))), std::move(views),
                                      source.path(), std::string(source.format()));
}

}  // namespace

Result<std::unique_ptr<Source>> pair_again(FileSystem& fs, std::unique_ptr<Source> source,
                                           std::span<const std::string> param_names) {
  if (param_names.empty() || source->pairing() == Pairing::none) return source;
  Import import(fs);
  const Source& original = import.keep(std::move(source));
  Unpaired plain = unpair(original, original.catalog().manifest().metadata);
  const Homes homes = optimizers_homes(plain.manifest);
  if (homes.empty()) return fail(Code::BadUsage, "parameter names are given, but there is no optimizer to name.");
  CKPT_TRY(load_references(import, plain, homes, [](const Storage& storage) { return storage.slot.has_value(); }));
  Weights weights;
  for (TensorId id = 0; id < plain.views.size(); ++id) {
    const Storage& storage = plain.manifest.plan[id];
    if (storage.slot) continue;
    const std::size_t added = import.add(storage, {.data = id});
    if (storage.role == Role::frozen) weights.entries.push_back({storage.name, added});
  }
  Adopter adopter(import);
  CKPT_TRY(adopt_optimizers(adopter, homes, {weights}, param_names));
  for (const auto& home : homes) adopter.adopt_rest(*home.second, "");
  restore_stride_orders(import, plain.manifest.plan);
  import.manifest().step = plain.manifest.step;
  import.manifest().omitted = std::move(plain.manifest.omitted);
  import.manifest().metadata = std::move(plain.manifest.metadata);
  return std::move(import).finish(std::string(original.format()), original.path(), original.has_checksums());
}

Result<AdoptedTree> adopt_tree(FileSystem& fs, const std::shared_ptr<const Source>& source) {
  Result<AdoptedTree> paired = adopted(fs, source, Pairs::where_it_can);
  if (paired && paired->source->catalog().manifest().optimizers.empty()) return paired;
  const auto gives_it_back = [&](const std::unique_ptr<Source>& back) {
    const Catalog& saved = source->catalog();
    return Likeness{saved, back->catalog()}(saved.manifest().metadata, back->catalog().manifest().metadata);
  };
  if (paired && with_state_dicts(*paired->source).map(gives_it_back).value_or(false)) return paired;
  return adopted(fs, source, Pairs::never);
}

Result<std::unique_ptr<Source>> with_state_dicts(const Source& source) {
  return without_slots(source, unpair(source, source.catalog().manifest().metadata));
}

Result<std::unique_ptr<Source>> as_torch_tree(const Source& source, Names names) {
  const Manifest& manifest = source.catalog().manifest();
  const Value tree = origin_of(manifest) <= Origin::tree ? tree_of(manifest) : torch_tree(source.catalog(), names);
  return without_slots(source, unpair(source, Value::Map{{kTorchKey, tree}}));
}

}  // namespace ckpt::foreign
