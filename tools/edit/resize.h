#pragma once

#include "tools/edit/edit.h"

namespace ckpt::edit {

// "NAME=ROWS". A new row's weights are the old rows' mean, so that it starts out as nothing special. Its first moment
// is zero and its second the old rows' mean: with a second moment of zero at a large step, when the bias correction
// is over, its first updates would be several times the ordinary size.
[[nodiscard]] Touched resize(Draft& draft, const std::string& argument);

}  // namespace ckpt::edit
