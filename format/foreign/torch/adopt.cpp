#include "format/foreign/torch/adopt.h"

#include <algorithm>

#include "format/base/value_access.h"
#include "format/foreign/torch/load.h"

namespace ckpt::foreign {
namespace {

struct StateDict {
  std::string path;
  std::vector<std::pair<std::string, Value*>> tensors;

  [[nodiscard]] std::size_t rank() const { return usual_rank(path); }
};

StateDict tensors_in(Value::Map& entries, const std::string& path) {
  StateDict dict{path, {}};
  for (Value::Pair& pair : entries) {
    auto& tensor = const_cast<Value&>(without_attributes(pair.value));
    if (tensor_id(tensor)) dict.tensors.emplace_back(key_text(pair.key), &tensor);
  }
  return dict;
}

StateDict tensors_of_module(Value& module, const std::string& path) {
  StateDict dict{path, {}};
  walk(module, "", [&](Value& value, const std::string& key) {
    auto& tensor = const_cast<Value&>(without_attributes(value));
    if (tensor_id(tensor)) dict.tensors.emplace_back(key, &tensor);
    return !tensor_id(tensor) && !is_optimizer(value);
  });
  return dict;
}

// Checkpoints also hold dicts of losses and of generator states, which are not weights.
bool is_state_dict(const Store& store, const Value& value, const StateDict& dict) {
  if (dict.tensors.empty()) return false;
  if (!state_of(value)["_metadata"].is_null() || (!dict.path.empty() && dict.rank() < kUsualKeys.size())) return true;
  return dict.tensors.size() == entries_of(value)->size() && std::ranges::any_of(dict.tensors, [&](const auto& entry) {
           const View& tensor = store.tensor(tensor_id(*entry.second).value_or(0));
           return is_float(tensor.dtype) && !tensor.shape.empty();
         });
}

// A weight that is saved on its own beside the state dicts, such as a temperature. A loss requires a gradient too.
bool is_learned(const Store& store, const Value& tensor) {
  return tagged(tensor, "parameter") != nullptr || (item(tagged(tensor, "tensor"), 1) == Value(true) &&
                                                    !store.tensor(tensor_id(tensor).value_or(0)).shape.empty());
}

std::vector<StateDict> find_state_dicts(const Store& store, Value& tree) {
  std::vector<StateDict> found;
  walk(tree, "", [&](Value& value, const std::string& path) {
    if (is_optimizer(value)) return false;
    if (!state_of(value)["_modules"].is_null()) {
      found.push_back(tensors_of_module(value, path));
      return false;
    }
    if (Value::Map* entries = entries_of(value)) {
      StateDict dict = tensors_in(*entries, path);
      if (is_state_dict(store, value, dict)) found.push_back(std::move(dict));
    }
    return true;
  });
  std::ranges::stable_sort(found, {}, [](const StateDict& dict) { return likelihood_of(dict.path); });
  const bool root_taken = std::ranges::any_of(found, [](const StateDict& dict) { return dict.path.empty(); });
  if (!root_taken && entries_of(tree) != nullptr) {
    StateDict loose = tensors_in(*entries_of(tree), "");
    if (!found.empty())
      std::erase_if(loose.tensors, [&](const auto& each) { return !is_learned(store, *each.second); });
    found.push_back(std::move(loose));
  }
  std::erase_if(found, [](const StateDict& dict) { return dict.tensors.empty(); });
  return found;
}

}  // namespace

std::size_t Adopter::adopt(Value& tensor, const std::string& name, Role role) {
  Value::Tagged view = std::move(*tensor.as<Value::Tagged>());
  const TensorId id = view.items[0].count().value_or(0);
  const std::string free = import_.free_name(name);
  const auto [known, fresh] = storages_.try_emplace(id, import_.manifest().plan.size());
  if (fresh) {
    import_.add(free, role, id);
  } else {
    import_.add_alias(known->second, free);
  }
  Storage& storage = import_.storage(known->second);
  if (view.tag == "parameter" || view.items[1] == Value(true)) {
    storage.requires_grad = view.items[1] == Value(true);
    storage.maybe_buffer = false;
  }
  view.items[0] = Value::Ref{free};
  if (view.tag == "parameter") view.items.resize(1);
  tensor = view.tag == "tensor" ? Value(Value::Ref{free}) : Value(std::move(view));
  return known->second;
}

std::vector<Weights> Adopter::adopt_weights(Value& tree, Naming naming) {
  std::vector<Weights> all;
  for (const StateDict& dict : find_state_dicts(import_.store(), tree)) {
    const bool bare = naming == Naming::keys && std::ranges::none_of(dict.tensors, [&](const auto& entry) {
                        return import_.find(entry.first).has_value();
                      });
    // Lightning's WeightAveraging moves the trained weights there, and saves their average as the model.
    Weights& weights = all.emplace_back(
        Weights{.usual = dict.rank() < kUsualKeys.size(), .is_trained = dict.path == "current_model_state"});
    for (const auto& [key, tensor] : dict.tensors) {
      weights.entries.push_back({key, adopt(*tensor, bare ? key : dotted(dict.path, key), Role::frozen)});
    }
  }
  return all;
}

void Adopter::adopt_rest(Value& tree, const std::string& path, Role role) {
  walk(tree, path, [&](Value& value, const std::string& name) {
    const bool bare_storage = item(tagged(value, "storage"), 0).count().has_value();
    if (tensor_id(value) || bare_storage) adopt(value, name, bare_storage ? Role::state : role);
    return true;
  });
}

}  // namespace ckpt::foreign
