#pragma once

#include <string>

#include "tools/report/findings.h"

namespace ckpt::report {

// The losses as SVG, with the saves and the resumes marked. It holds numbers alone, and is empty without any loss.
[[nodiscard]] std::string loss_chart(const Findings& findings);

}  // namespace ckpt::report
