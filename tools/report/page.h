#pragma once

#include <string>
#include <string_view>

#include "tools/report/findings.h"

namespace ckpt::report {

inline constexpr std::string_view kPageStart = "<!doctype html>";

// HTML with inline SVG. It has no script and loads nothing, and its own policy forbids both.
[[nodiscard]] std::string render(const Findings& findings);

}  // namespace ckpt::report
