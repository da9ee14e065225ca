#pragma once

#include "tools/edit/edit.h"

namespace ckpt::edit {

// "lr=1e-4", "betas=0.9,0.95" or "1.weight_decay=0". The option must exist, and keeps its type.
[[nodiscard]] Touched set_option(Draft& draft, const std::string& argument);

}  // namespace ckpt::edit
