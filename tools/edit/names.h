// Renaming and removing storages, with everything that refers to them.
#pragma once

#include <map>
#include <set>
#include <string>

#include "tools/edit/derived.h"

namespace ckpt::edit {

using NameSet = std::set<std::string, std::less<>>;

// A storage's name and its aliases.
template <class Tensor>
[[nodiscard]] std::vector<std::string> names_of(const Tensor& tensor) {
  std::vector<std::string> names{tensor.name};
  names.insert(names.end(), tensor.aliases.begin(), tensor.aliases.end());
  return names;
}

// Keys of the metadata's maps follow, since a state dict's keys are its storages' names.
void rename_all(Draft& draft, const std::map<std::string, std::string>& new_names);

// A storage goes with its last name, and takes its slots and its place in the groups along.
void remove_names(Draft& draft, NameSet names);

// From the manifest and from the tree of the file that it came from. Slots are the caller's to remove.
void remove_optimizers(Draft& draft);

}  // namespace ckpt::edit
