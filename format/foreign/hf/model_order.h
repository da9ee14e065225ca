// The order in which a transformers model makes its parameters. An optimizer counts in it, and safetensors loses it.
#pragma once

#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "format/file/value.h"

namespace ckpt::foreign {

// The indices of the names in model order; none if the place of any two depends on a word that the type does not list.
[[nodiscard]] std::optional<std::vector<std::size_t>> model_order(std::string_view model_type,
                                                                  const std::vector<std::string>& names);

// The known type that an adapter_config.json names its base after, by class or else by name; empty if there is none.
[[nodiscard]] std::string_view base_model_type(const Value& adapter_config);

}  // namespace ckpt::foreign
