// Trees whose tensors are a Source's storages already, read as those of a torch.save file are; and the way back.
#pragma once

#include <memory>
#include <span>
#include <string>

#include "format/file/source.h"
#include "format/foreign/torch/write.h"
#include "format/io/file_system.h"

namespace ckpt::foreign {

// The source as if its original had been opened with these names. It stays as it is if there are none, or if its
// optimizers did not come from PyTorch's state dicts.
[[nodiscard]] Result<std::unique_ptr<Source>> pair_again(FileSystem& fs, std::unique_ptr<Source> source,
                                                         std::span<const std::string> param_names);

// For a tree of the Python package's, each of whose tensors is a plain storage: the same with its model and its
// optimizers found. These are paired only if with_state_dicts() then gives the tree back.
struct AdoptedTree {
  std::unique_ptr<Source> source;
  std::vector<std::size_t> origins;  // for each of its fields, the storage of the original that has its values
};
[[nodiscard]] Result<AdoptedTree> adopt_tree(FileSystem& fs, const std::shared_ptr<const Source>& source);

// The source as the file of torch.save that it would be converted to. It reads from the original.
[[nodiscard]] Result<std::unique_ptr<Source>> as_torch_tree(const Source& source, Names names);

// The source with each optimizer of its tree as a state dict again, whose tensors are storages of their own. It reads
// from the original.
[[nodiscard]] Result<std::unique_ptr<Source>> with_state_dicts(const Source& source);

}  // namespace ckpt::foreign
