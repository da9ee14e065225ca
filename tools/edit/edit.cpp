#include "tools/edit/edit.h"

#include <algorithm>
#include <array>

#include "format/foreign/contents.h"
#include "format/foreign/core/values.h"
#include "format/foreign/hf/folder.h"
#include "format/layout/floats.h"
#include "tools/edit/options.h"
#include "tools/edit/resize.h"
#include "tools/edit/values.h"
#include "verify/elements.h"

namespace ckpt::edit {
namespace {

using Test = std::function<bool(const Storage&)>;

struct Selection {
  std::vector<std::string> storages;  // their first names, in order
  NameSet names;                      // all their names
};

Result<Selection> select(const Draft& draft, const std::string& pattern, const Test& fits, std::string_view kind) {
  Selection found;
  for (const Part& part : draft.parts) {
    const std::vector<std::string> names = names_of(part.storage);
    const auto matches = [&](const std::string& name) { return matches_glob(pattern, name); };
    if (!fits(part.storage) || std::ranges::none_of(names, matches)) continue;
    found.storages.push_back(part.storage.name);
    found.names.insert(names.begin(), names.end());
  }
  if (found.storages.empty()) return fail(Code::BadUsage, "it matches no {}. `ckpt inspect` lists the names.", kind);
  return found;
}

// Weights with any optimizer state.
Test has_state(const Draft& draft) {
  NameSet owners;
  for (const Part& part : draft.parts) {
    if (part.storage.slot) owners.insert(part.storage.slot->owner);
  }
  return [owners](const Storage& storage) {
    return storage.role == Role::trainable || storage.step ||
           std::ranges::any_of(names_of(storage), [&](const std::string& name) { return owners.contains(name); });
  };
}

template <class Visit>
void for_each_group(Draft& draft, const Visit& visit) {
  for (Optimizer& optimizer : draft.manifest.optimizers) std::ranges::for_each(optimizer.groups, visit);
}

void remove_state(Draft& draft, const NameSet& names) {
  NameSet slots;
  for (Part& part : draft.parts) {
    Storage& storage = part.storage;
    if (storage.slot && names.contains(storage.slot->owner))
      std::ranges::copy(names_of(storage), std::inserter(slots, slots.end()));
    if (!names.contains(storage.name)) continue;
    if (storage.role == Role::trainable) storage.role = Role::frozen;
    storage.step.reset();
    storage.moment_dtype.reset();
    part.recipe(FieldKind::first_moment) = part.recipe(FieldKind::second_moment) = nullptr;
  }
  for_each_group(draft, [&](Group& group) {
    for (Member& member : group.members) {
      if (names.contains(member.name)) member.state.clear();
    }
  });
  remove_names(draft, slots);
}

Touched strip_optimizer(Draft& draft, const std::string&) {
  const Result<Selection> found = select(draft, "*", has_state(draft), "optimizer state");
  if (!found && draft.manifest.optimizers.empty()) return fail(Code::BadUsage, "the checkpoint has no optimizer.");
  if (found) remove_state(draft, found->names);
  remove_optimizers(draft);
  return found ? found->storages : std::vector<std::string>();
}

Touched reset_moments(Draft& draft, const std::string& pattern) {
  const Selection found = CKPT_TRY(select(draft, pattern, has_state(draft), "weight with optimizer state"));
  reset_state(draft, found.names);
  return found.storages;
}

// A frozen weight keeps its place in its group, as in PyTorch. Hugging Face's Trainer leaves it out.
Touched freeze(Draft& draft, const std::string& pattern) {
  const Test stateful = has_state(draft);
  const Selection found = CKPT_TRY(select(
      draft, pattern, [&](const Storage& storage) { return stateful(storage) || storage.requires_grad == true; },
      "weight that is being trained"));
  remove_state(draft, found.names);
  for (Part& part : draft.parts) {
    if (found.names.contains(part.storage.name) && part.storage.requires_grad) part.storage.requires_grad = false;
  }
  if (!draft.manifest.metadata[foreign::kHfKey].is_null()) {
    for_each_group(draft, [&](Group& group) {
      std::erase_if(group.members, [&](const Member& member) { return found.names.contains(member.name); });
    });
  }
  return found.storages;
}

// Each joins the first group that has its like, a matrix or not, at its place in the model's order.
void join_groups(Draft& draft, NameSet names) {
  if (draft.manifest.optimizers.empty() || draft.manifest.optimizers.front().groups.empty()) return;
  std::map<std::string_view, std::size_t> places;
  for (std::size_t index = 0; index < draft.parts.size(); ++index) {
    places[draft.parts[index].storage.name] = index;
    for (const std::string& alias : draft.parts[index].storage.aliases) places[alias] = index;
  }
  const auto is_matrix = [&](std::size_t index) { return draft.parts[index].storage.shape.size() >= 2; };
  std::vector<Group>& groups = draft.manifest.optimizers.front().groups;
  std::array<Group*, 2> homes{};
  for (Group& group : groups) {
    for (const Member& member : group.members) {
      const auto place = places.find(member.name);
      if (place == places.end()) continue;
      names.erase(draft.parts[place->second].storage.name);
      if (Group*& home = homes.at(is_matrix(place->second) ? 1 : 0); home == nullptr) home = &group;
    }
  }
  std::set<Group*> joined;
  for (std::size_t index = 0; index < draft.parts.size(); ++index) {
    if (!names.contains(draft.parts[index].storage.name)) continue;
    Group* home = homes.at(is_matrix(index) ? 1 : 0);
    if (home == nullptr) home = is_matrix(index) ? &groups.front() : &groups.back();
    home->members.push_back({draft.parts[index].storage.name});
    joined.insert(home);
  }
  for (Group* group : joined) {
    std::ranges::stable_sort(group->members, {}, [&](const Member& member) {
      return places.contains(member.name) ? places[member.name] : 0;
    });
  }
}

Touched unfreeze(Draft& draft, const std::string& pattern) {
  for (const Optimizer& optimizer : draft.manifest.optimizers) {
    if (optimizer.class_name.empty() || optimizer.class_name.find("Adam") != std::string::npos) break;
    return fail(Code::Unsupported, "it gives AdamW's moments, but the optimizer is {}.", optimizer.class_name);
  }
  const Test stateful = has_state(draft);
  const Selection found = CKPT_TRY(select(
      draft, pattern,
      [&](const Storage& storage) {
        return storage.role == Role::frozen && converts_to_f32(storage.dtype) && !stateful(storage);
      },
      "frozen weight of floats"));
  for (Part& part : draft.parts) {
    Storage& storage = part.storage;
    if (!found.names.contains(storage.name)) continue;
    storage.role = Role::trainable;
    storage.step = 0;
    storage.maybe_buffer = false;
    if (storage.requires_grad) storage.requires_grad = true;
    if (dtype_width(storage.dtype) < dtype_width(DType::f32)) storage.moment_dtype = storage.dtype;
  }
  join_groups(draft, found.names);
  return found.storages;
}

Touched drop(Draft& draft, const std::string& pattern) {
  std::vector<std::string> dropped;
  const auto collect = [&](const auto& tensor) {
    std::ranges::copy_if(names_of(tensor), std::back_inserter(dropped),
                         [&](const std::string& name) { return matches_glob(pattern, name); });
  };
  for (const Part& part : draft.parts) collect(part.storage);
  std::ranges::for_each(draft.manifest.omitted, collect);
  if (dropped.empty()) return fail(Code::BadUsage, "it matches no name. `ckpt inspect` lists them.");
  remove_names(draft, {dropped.begin(), dropped.end()});
  return dropped;
}

// Only the model's own names: not side files, slots or the tensors of the metadata.
Touched rename(Draft& draft, const std::string& argument) {
  const std::size_t equals = argument.find('=');
  if (equals == std::string::npos) return fail(Code::BadUsage, "it needs OLD=NEW; either may be empty.");
  std::map<std::string, std::string> new_names;
  std::vector<std::string> renamed;
  const auto collect = [&](const auto& tensor) {
    for (const std::string& name : names_of(tensor)) {
      if (!name.starts_with(std::string_view(argument).substr(0, equals))) continue;
      renamed.push_back(new_names[name] = argument.substr(equals + 1) + name.substr(equals));
    }
  };
  const std::unique_ptr<Source> now = CKPT_TRY(draft.finish());
  for (const std::size_t index : foreign::contents_of(now->catalog()).model) collect(draft.parts[index].storage);
  std::ranges::for_each(draft.manifest.omitted, collect);
  if (renamed.empty()) return fail(Code::BadUsage, "no name starts with \"{}\".", argument.substr(0, equals));
  rename_all(draft, new_names);
  return renamed;
}

Touched cast_weights(Draft& draft, const std::string& argument) {
  const std::optional<DType> dtype = parse_dtype(argument);
  if (!dtype || !converts_to_f32(*dtype)) return fail(Code::BadUsage, "the type is f64, f32, f16 or bf16.");
  std::vector<std::string> names;
  const std::unique_ptr<Source> now = CKPT_TRY(draft.finish());
  for (const std::size_t index : foreign::contents_of(now->catalog()).model) {
    Part& part = draft.parts[index];
    if (!is_float(part.storage.dtype) || numbers_in(part.storage.dtype) != 1) continue;
    if (part.storage.dtype != *dtype) cast(part, *dtype);
    names.push_back(part.storage.name);
  }
  if (names.empty()) return fail(Code::BadUsage, "the model has no floats.");
  return names;
}

// clang-format off
const auto kOperations = std::to_array<Operation>({
    {"--strip-optimizer", "", "Remove all optimizer state", strip_optimizer},
    {"--reset-moments", "GLOB", "Zero these weights' moments and step", reset_moments},
    {"--freeze", "GLOB", "Remove these weights' optimizer state", freeze},
    {"--unfreeze", "GLOB", "Give these weights zero moments, at step 0", unfreeze},
    {"--drop", "GLOB", "Remove these names; a storage goes with its last", drop},
    {"--rename", "OLD=NEW", "Replace a prefix of the model's names", rename},
    {"--resize", "NAME=ROWS", "Add or cut rows; the old ones keep their weights and moments", resize},
    {"--cast", "DTYPE", "Convert the weights to f64, f32, f16 or bf16; moments stay", cast_weights},
    {"--set", "KEY=VALUE", "Set an option of all groups (lr=1e-4), or of one (1.weight_decay=0)", set_option},
});
// clang-format on

}  // namespace

std::span<const Operation> operations() { return kOperations; }

Status check_named(const Source& source) {
  const auto by_position = [](const Storage& storage) { return storage.slot && storage.slot->owner == storage.name; };
  if (std::ranges::none_of(source.catalog().plan(), by_position)) return {};
  return at(source.path(),
            fail(Code::UnpairedState,
                 "this holds an optimizer's state dict, which names no weights. Write it for PyTorch with "
                 "`ckpt convert SRC copy.pt`, and edit that: reading it pairs the state."));
}

bool is_average(const Slot& slot) {
  constexpr auto kAverages =
      std::to_array<std::string_view>({"exp_avg", "exp_avg_sq", "max_exp_avg_sq", "exp_inf", "momentum_buffer",
                                       "square_avg", "grad_avg", "acc_delta", "sum", "step"});
  return std::ranges::count(kAverages, slot.name) != 0;
}

void reset_state(Draft& draft, const NameSet& names) {
  for (Part& part : draft.parts) {
    Storage& storage = part.storage;
    if (storage.slot && names.contains(storage.slot->owner) && is_average(*storage.slot))
      part.recipe(FieldKind::data) = nullptr;
    if (storage.slot && names.contains(storage.slot->owner) && storage.slot->name == "mu_product" &&
        storage.shape.empty() && storage.dtype == DType::f32) {
      part.recipe(FieldKind::data) = [](std::uint64_t, std::span<std::byte> out) {
        from_f32(DType::f32, std::array{1.0F}, out);  // NAdam's product starts at 1
        return Status();
      };
    }
    if (!names.contains(storage.name)) continue;
    part.recipe(FieldKind::first_moment) = part.recipe(FieldKind::second_moment) = nullptr;
    if (storage.step || storage.role == Role::trainable) storage.step = 0;
  }
  for_each_group(draft, [&](Group& group) {
    for (Member& member : group.members) {
      if (Value* step = foreign::find(member.state, "step"); step != nullptr && names.contains(member.name)) *step = 0;
    }
  });
}

}  // namespace ckpt::edit
