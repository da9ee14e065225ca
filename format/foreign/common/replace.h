// Putting a converted folder in place of an older one.
#pragma once

#include <functional>
#include <set>
#include <string>

#include "format/io/file_system.h"

namespace ckpt::foreign {

// Has `fill` fill a new folder durably, and gives it the name `path`. What has that name goes in the same step, unless
// it holds a file that is neither among `names` nor of a kind that a conversion writes: then nothing is changed.
[[nodiscard]] Status put_folder(FileSystem& fs, const Path& path, const std::set<std::string>& names,
                                const std::function<Status(const Path&)>& fill);

// The same in a store, which has no such step. Once all is uploaded, the old objects go and the new ones appear.
// Weights go first and appear last, so a kill in between leaves no checkpoint rather than a mixture.
[[nodiscard]] Status upload_folder(FileSystem& fs, const Path& path, const std::set<std::string>& names,
                                   const std::function<Status(const std::string& name, File&)>& fill);

}  // namespace ckpt::foreign
