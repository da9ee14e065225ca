// Folding repeated layers for a table: h.0.ln_1.bias to h.11.ln_1.bias become h.{0-11}.ln_1.bias.
#pragma once

#include <string>
#include <vector>

namespace ckpt::cli {

struct Foldable {
  std::string name;
  std::string likeness;  // names fold only if this is equal too
};

struct Fold {
  std::string name;
  std::size_t first;  // the index of its first item
  std::size_t count;
};

// In the order of their first items. Names fold on the first of their dotted components that is a number.
[[nodiscard]] std::vector<Fold> fold_layers(const std::vector<Foldable>& items);

}  // namespace ckpt::cli
