#include "format/foreign/torch/optimizer.h"

#include <algorithm>
#include <cmath>
#include <unordered_set>

#include "format/base/value_access.h"
#include "format/foreign/torch/load.h"
#include "format/foreign/torch/pairing.h"
#include "format/layout/floats.h"
#include "format/optimizer/table.h"

namespace ckpt::foreign {
namespace {

const View* tensor_in(const Store& store, const Value& value) {
  const std::optional<TensorId> id = tensor_id(value);
  return id ? &store.tensor(*id) : nullptr;
}

std::optional<Shape> parameter_shape(const Store& store, const Value::Map& state) {
  for (const SlotKind& slot : slot_kinds()) {
    const View* tensor = slot.form == SlotKind::Form::weight ? tensor_in(store, lookup(state, slot.name)) : nullptr;
    if (tensor != nullptr) return tensor->shape;
  }
  // Adafactor keeps means of rows and of columns: PyTorch's with their axis of 1, and Hugging Face's without.
  for (const auto& [rows_key, columns_key] : {std::pair("row_var", "col_var"), {"exp_avg_sq_row", "exp_avg_sq_col"}}) {
    const View* rows = tensor_in(store, lookup(state, rows_key));
    const View* columns = tensor_in(store, lookup(state, columns_key));
    if (rows == nullptr || columns == nullptr || rows->shape.empty() || columns->shape.empty()) continue;
    Shape shape = rows->shape;
    if (std::string_view(rows_key) == "row_var") shape.pop_back();
    shape.push_back(columns->shape.back());
    return shape;
  }
  return std::nullopt;
}

// One optimizer's state dict in a loaded tree.
class OptimizerDict {
 public:
  OptimizerDict(Adopter& adopter, Value& dict, std::string path)
      : adopter_(adopter), import_(adopter.import()), dict_(dict), path_(path.empty() ? "optimizer" : std::move(path)) {
    std::unordered_map<std::string, Value::Map*> by_key;
    if (Value* state = find(*entries_of(dict), "state"); state != nullptr && entries_of(*state) != nullptr) {
      for (Value::Pair& pair : *entries_of(*state)) by_key.emplace(key_text(pair.key), entries_of(pair.value));
    }
    for (const Value& group : groups()) {
      const Value::List& keys = *items_of(group["params"]);
      const Value::List* names = items_of(group["param_names"]);
      members_.shapes.emplace_back();
      for (std::size_t place = 0; place < keys.size(); ++place) {
        // A parameter that is listed twice has its state once.
        Value::Map* state = std::exchange(by_key[key_text(keys[place])], nullptr);
        entries_.push_back({key_text(keys[place]), state});
        members_.shapes.back().push_back(state != nullptr ? parameter_shape(import_.store(), *state) : std::nullopt);
        for (std::size_t key = 0; state != nullptr && slots_.size() == key && key < state->size(); ++key) {
          slots_.push_back(key_text((*state)[key].key));
        }
        if (names != nullptr) set(style_, "param_names", true);
        if (text_of(keys[place])) set(style_, "by_name", true);
        const std::optional<std::string_view> name = text_of(names != nullptr ? item(names, place) : keys[place]);
        if (name) members_.names.emplace_back(*name);
      }
    }
    if (members_.names.size() != entries_.size()) members_.names.clear();
    if (const Value::List* inferred = items_of(lookup(*entries_of(dict), kInferredNamesKey))) {
      for (const Value& name : *inferred) members_.inferred_names.push_back(key_text(name));
    }
  }

  [[nodiscard]] const Members& members() const { return members_; }

  // `claimed` has the storages whose moments and step an earlier optimizer owns.
  void adopt_paired(const Match& match, std::unordered_set<std::size_t>& claimed) {
    Value::Map renamed;
    std::vector<Member> members;
    for (std::size_t index = 0; index < entries_.size(); ++index) {
      const std::size_t storage = match.storages[index];
      import_.storage(storage).maybe_buffer = false;
      Member& member = members.emplace_back(Member{import_.storage(storage).name, {}});
      if (!members_.names.empty() && members_.names[index] != member.name) {
        renamed.push_back({member.name, members_.names[index]});
      }
      const bool owns = claimed.insert(storage).second;
      Value::Map* state = entries_[index].state;
      if (state == nullptr) continue;
      if (owns) {
        take_step(*state, storage);
        take_moments(*state, storage);
      }
      member.state = take_slots(*state, member.name, dotted(path_, "state." + member.name));
    }
    if (!renamed.empty()) set(style_, "names", std::move(renamed));

    const std::size_t index = import_.manifest().optimizers.size();
    auto next = members.begin();
    auto shapes = members_.shapes.begin();
    for (Group& group : add_optimizer().groups) {
      while (group.members.size() < shapes->size()) group.members.push_back(std::move(*next++));
      ++shapes;
    }
    set(style_, "pairing", std::string(pairing_name(match.pairing)));
    if (!take(*entries_of(dict_), kInferredNamesKey).is_null()) set(style_, "inferred", true);
    dict_ = Value::Tagged{"optimizer", {index, std::move(style_), remainder()}};
  }

  void adopt_unpaired(const Match& match) {
    const std::size_t first = import_.manifest().plan.size();
    for (const Entry& entry : entries_) {
      if (entry.state == nullptr) continue;
      for (Value::Pair& pair : *entry.state) {
        if (!tensor_id(pair.value)) continue;
        const std::size_t index = import_.manifest().plan.size();
        adopter_.adopt_rest(pair.value, dotted(path_, "state." + entry.key + "." + key_text(pair.key)));
        if (index == import_.manifest().plan.size()) continue;  // it is a further name of a tensor
        Storage& storage = import_.storage(index);
        storage.slot = Slot{storage.name, key_text(pair.key), import_.manifest().optimizers.size()};
      }
    }
    const bool has_state = import_.manifest().plan.size() != first;
    add_optimizer();
    if (match.mismatch) import_.add_problem(*match.mismatch);
    if (!has_state) return;  // then nothing can be misplaced
    const std::string why =
        fmt::format("the state of {} is unpaired: PyTorch stores it by position, and {}.", path_, match.why_not);
    import_.note_unpaired(why);
  }

  // The two moments of one parameter must agree, whichever weight it is.
  void check_moment_shapes(const Match& match) const {
    for (std::size_t index = 0; index < entries_.size(); ++index) {
      if (entries_[index].state == nullptr) continue;
      const View* first = tensor_in(import_.store(), lookup(*entries_[index].state, kFirstMomentKey));
      const View* second = tensor_in(import_.store(), lookup(*entries_[index].state, kSecondMomentKey));
      // NovoGrad's second moment is one number.
      if (first == nullptr || second == nullptr || first->shape == second->shape || second->shape.empty()) continue;
      const std::string name = match.storages.empty() ? "" : import_.storage(match.storages[index]).name;
      const Failure mismatch = fail(Code::MomentShapeMismatch, "the moments of {} have two shapes, {} and {}.",
                                    name.empty() ? "parameter " + entries_[index].key : name, shape_text(first->shape),
                                    shape_text(second->shape));
      import_.add_problem(about(name, mismatch).value());
    }
  }

 private:
  struct Entry {
    std::string key;
    Value::Map* state;  // null if it has none
  };

  [[nodiscard]] const Value::List& groups() const { return *items_of(lookup(*entries_of(dict_), "param_groups")); }

  // With its groups' options, and no members.
  Optimizer& add_optimizer() {
    adopter_.adopt_rest(dict_, path_);
    Optimizer optimizer{.name = path_};
    for (const Value& group : groups()) {
      Value::Map& options = optimizer.groups.emplace_back(Group{*group.as<Value::Map>(), {}}).options;
      take(options, "params");
      take(options, "param_names");
    }
    optimizer.class_name = class_by_keys(optimizer.groups.front().options, slots_);
    return import_.manifest().optimizers.emplace_back(std::move(optimizer));
  }

  // What the manifest does not hold: other keys, and state that is no member's.
  Value::Map remainder() {
    Value::Map rest = std::move(*entries_of(dict_));
    take(rest, "param_groups");
    Value state = take(rest, "state");
    if (Value::Map* entries = entries_of(state)) {
      std::erase_if(*entries, [](const Value::Pair& pair) {
        return entries_of(pair.value) != nullptr && entries_of(pair.value)->empty();
      });
      if (!entries->empty()) rest.push_back({"state", std::move(*entries)});
    }
    return rest;
  }

  // A step that is no whole number, or is spelled unlike the others, stays where it is and becomes a slot.
  void take_step(Value::Map& state, std::size_t storage) {
    const Value& given = lookup(state, "step");
    std::optional<std::uint64_t> step = given.count();
    std::string spelling = "int";
    if (const std::optional<TensorId> id = tensor_id(given)) {
      const View& tensor = import_.store().tensor(*id);
      if (!tensor.shape.empty() || (tensor.dtype != DType::f32 && tensor.dtype != DType::f64)) return;
      float narrow = 0;
      double wide = 0;
      const auto bytes = tensor.dtype == DType::f32
                             ? std::span<std::byte>(std::as_writable_bytes(std::span(&narrow, 1)))
                             : std::as_writable_bytes(std::span(&wide, 1));
      if (!tensor.read(0, bytes)) return;  // the slot will show the damage
      const double number = wide + narrow;
      if (number >= 0 && number < 0x1p53 && number == std::floor(number)) step = static_cast<std::uint64_t>(number);
      spelling = dtype_name(tensor.dtype);
    }
    if (!step || text_of(lookup(style_, "step")).value_or(spelling) != spelling) return;
    set(style_, "step", spelling);
    import_.storage(storage).step = step;
    take(state, "step");
  }

  void take_moments(Value::Map& state, std::size_t storage) {
    const std::optional<TensorId> first = tensor_id(lookup(state, kFirstMomentKey));
    const std::optional<TensorId> second = tensor_id(lookup(state, kSecondMomentKey));
    if (!first || !second) return;
    const View& m = import_.store().tensor(*first);
    const View& v = import_.store().tensor(*second);
    if (m.shape != v.shape || m.dtype != v.dtype || !converts_to_f32(m.dtype) || m.dtype == DType::f64) return;
    import_.add_moments(storage, *first, *second);
    // Loading copies a weight into the model's own layout, but keeps a moment's, which a fused update relies on.
    import_.storage(storage).stride_order = m.stride_order();
    take(state, kFirstMomentKey);
    take(state, kSecondMomentKey);
  }

  // Empties the state, and returns what of it is not a tensor.
  Value::Map take_slots(Value::Map& state, const std::string& owner, const std::string& path) {
    Value::Map others;
    for (Value::Pair& pair : std::exchange(state, {})) {
      const std::optional<TensorId> tensor = tensor_id(pair.value);
      if (tensor && text_of(pair.key)) {
        const std::size_t index =
            import_.add(import_.free_name(dotted(path, key_text(pair.key))), Role::state, *tensor);
        import_.storage(index).slot = Slot{owner, key_text(pair.key), import_.manifest().optimizers.size()};
      } else {
        adopter_.adopt_rest(pair.value, dotted(path, key_text(pair.key)));
        others.push_back(std::move(pair));
      }
    }
    return others;
  }

  Adopter& adopter_;
  Import& import_;
  Value& dict_;
  std::string path_;
  std::vector<Entry> entries_;
  std::vector<std::string> slots_;  // of the first member that has state
  Members members_;
  Value::Map style_;
};

}  // namespace

Status adopt_optimizers(Adopter& adopter, const Homes& trees, const std::vector<Weights>& weights,
                        std::span<const std::string> param_names, Pairs pairs) {
  std::vector<OptimizerDict> dicts;
  std::vector<Members> members;
  for (const auto& [path, tree] : trees) {
    walk(*tree, path, [&](Value& value, const std::string& where) {
      if (!is_optimizer(value)) return true;
      if (pairs == Pairs::never || dicts.size() <= kMaxOptimizers)
        members.push_back(dicts.emplace_back(adopter, value, where).members());
      return false;
    });
  }
  if (pairs != Pairs::never && dicts.size() > kMaxOptimizers) {
    return fail(Code::TooManyValues, "there are more optimizers than the limit of {}.", kMaxOptimizers);
  }
  Import& import = adopter.import();
  std::vector<Match> matches(dicts.size(), {.why_not = "it would not come back as it is"});
  if (pairs != Pairs::never) {
    matches = CKPT_TRY(pair_optimizers(import.manifest().plan, weights, members, param_names));
  }
  std::unordered_set<std::size_t> claimed;
  for (std::size_t index = 0; index < dicts.size(); ++index) {
    dicts[index].check_moment_shapes(matches[index]);
    if (matches[index].pairing == Pairing::unpaired) {
      dicts[index].adopt_unpaired(matches[index]);
    } else {
      dicts[index].adopt_paired(matches[index], claimed);
    }
  }
  for (std::size_t index = 0; index < import.manifest().plan.size() && !dicts.empty(); ++index) {
    Storage& storage = import.storage(index);
    if (storage.role != Role::frozen || may_be_trained(storage) || claimed.contains(index)) continue;
    storage.role = Role::state;
    storage.requires_grad = storage.requires_grad.value_or(false);  // so it is known for a buffer
    storage.maybe_buffer = false;
  }
  return {};
}

std::optional<std::uint64_t> latest_step(const Plan& plan) {
  std::optional<std::uint64_t> latest;
  for (const Storage& storage : plan) latest = std::max(latest, storage.step);
  return latest;
}

Status adopt_checkpoint(Import& import, Value tree, Adopter::Naming naming, std::span<const std::string> param_names,
                        Origin origin, Pairs pairs) {
  Adopter adopter(import);
  std::vector<Weights> weights = adopter.adopt_weights(tree, naming);
  if (std::ranges::any_of(weights, &Weights::is_trained)) {
    std::erase_if(weights, [](const Weights& dict) { return !dict.is_trained; });
  }
  CKPT_TRY(adopt_optimizers(adopter, {{"", &tree}}, weights, param_names, pairs));
  Manifest& manifest = import.manifest();
  const std::size_t known = manifest.plan.size();
  adopter.adopt_rest(tree, "", known == 0 ? Role::frozen : Role::state);
  // What is left may be a weight in a form of its own, so all but numbers such as a loss are judged as buffers.
  for (Storage& storage : std::span(manifest.plan).subspan(known)) {
    if (storage.role != Role::state || storage.shape.empty() || !may_be_trained(storage)) continue;
    storage.requires_grad = storage.requires_grad.value_or(false);
  }
  for (const std::string_view key : {"global_step", "iter_num", "iteration", "step"}) {
    if (!manifest.step && entries_of(tree) != nullptr)
      manifest.step = plain_value(lookup(*entries_of(tree), key)).count();
  }
  if (!manifest.step) manifest.step = latest_step(manifest.plan);
  Value::Map metadata;
  metadata.push_back({std::string(origin_name(origin)), std::move(tree)});
  manifest.metadata = std::move(metadata);
  return {};
}

Result<std::unique_ptr<Source>> open_torch(FileSystem& fs, const Path& path, std::span<const std::string> param_names) {
  Import import(fs);
  const Window file = CKPT_TRY(import.store().add_file(path));
  Loaded loaded = CKPT_TRY(load_torch(import.store(), file));
  CKPT_TRY(adopt_checkpoint(import, std::move(loaded.tree), Adopter::Naming::keys, param_names));
  return std::move(import).finish(std::string(loaded.format), path, loaded.checksummed);
}

}  // namespace ckpt::foreign
