// Finding the weights in a loaded tree, and giving every tensor of it a storage.
//
// An adopted tree refers to storages by name: a tensor is a Ref, and `parameter` and `storage` have a Ref for their id.
#pragma once

#include <array>
#include <string>
#include <unordered_map>
#include <vector>

#include "format/file/metadata.h"
#include "format/foreign/common/import.h"
#include "format/optimizer/records.h"

namespace ckpt::foreign {

// The weights of one state dict, in its order.
struct Weights {
  struct Entry {
    std::string key;
    std::size_t storage;
  };
  std::vector<Entry> entries;
  bool usual = false;       // it lies under a key such as "model", or is the whole file
  bool in_order = true;     // the order is the model's
  bool is_trained = false;  // it is known to be what the optimizers train, although another is the model
};

class Adopter {
 public:
  explicit Adopter(Import& import) : import_(import) {}

  [[nodiscard]] Import& import() const { return import_; }

  enum class Naming {
    keys,   // a state dict's own keys, unless one is taken
    paths,  // with the keys that lead to it
  };
  // Every state dict outside the optimizers, the likeliest to be the model first.
  std::vector<Weights> adopt_weights(Value& tree, Naming naming);

  // The tensors that are left, under their paths.
  void adopt_rest(Value& tree, const std::string& path, Role role = Role::state);

 private:
  // Equal views become one storage with several names.
  std::size_t adopt(Value& tensor, const std::string& name, Role role);

  Import& import_;
  std::unordered_map<TensorId, std::size_t> storages_;
};

}  // namespace ckpt::foreign
