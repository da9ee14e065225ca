// What is inside a checkpoint, from its manifest alone.
#pragma once

#include <optional>
#include <string>
#include <vector>

#include "format/file/source.h"

namespace ckpt {

// For each storage, the group that its moments and step belong to. Groups count on through all optimizers.
[[nodiscard]] std::vector<std::optional<std::size_t>> groups_by_storage(const Catalog& catalog);

// One line of JSON, without its newline.
[[nodiscard]] std::string summary_json(const Source& source);

}  // namespace ckpt
