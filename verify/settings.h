#pragma once

#include "verify/comparison.h"

namespace ckpt {

// Adds how the step, the optimizers and the metadata differ, leaf by leaf.
void compare_settings(const Manifest& a, const Manifest& b, Comparison& comparison);

}  // namespace ckpt
