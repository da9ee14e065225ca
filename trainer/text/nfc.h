// Unicode's Normalization Form C as `tokenizers` has it, which is that of Unicode 9.
#pragma once

#include <optional>
#include <string>
#include <string_view>

namespace ckpt {

// Nothing if the text, which must be UTF-8, is in that form already.
[[nodiscard]] std::optional<std::string> changed_by_nfc(std::string_view text);

}  // namespace ckpt
