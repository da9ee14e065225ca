// The small files that travel with a model: its tokenizer, and what says how to use it.
#pragma once

#include <map>
#include <string>

#include "format/file/source.h"

namespace ckpt {

inline constexpr std::uint64_t kMaxSideFileBytes = std::uint64_t{64} << 20;

// Contents by name. In a checkpoint each is an attachment.
using SideFiles = std::map<std::string, std::string, std::less<>>;

// Those that the source has. Any other attachment, such as a Trainer's state, is about the run that it came from.
[[nodiscard]] Result<SideFiles> read_side_files(const Source& source);

}  // namespace ckpt
