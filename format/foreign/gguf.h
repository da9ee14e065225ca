// GGUF, versions 2 and 3, which differ only in that 3 may be big-endian. Shapes are given outermost first.
#pragma once

#include <memory>
#include <optional>
#include <string_view>

#include "format/file/source.h"
#include "format/io/file_system.h"

namespace ckpt::foreign {

[[nodiscard]] inline bool looks_like_gguf(std::string_view start) { return start.starts_with("GGUF"); }

// The metadata is the file's own, as a map.
[[nodiscard]] Result<std::unique_ptr<Source>> open_gguf(FileSystem& fs, const Path& path);

// A quantised type. A storage holds its rows as bytes.
struct BlockType {
  std::uint32_t id;
  std::string_view name;
  std::uint64_t values;
  std::uint64_t bytes;
  std::optional<std::uint64_t> scale_offset;  // of the f16 that scales the block, where it is one plain number
};

[[nodiscard]] const BlockType* find_block_type(std::string_view name);

// The shape of the values that a storage stands for: its own, unless it holds blocks of a known type.
[[nodiscard]] Shape value_shape(const Storage& storage);

}  // namespace ckpt::foreign
