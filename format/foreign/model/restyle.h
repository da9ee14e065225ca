// A GPT-2 seen under another program's conventions. Moments move with their weights.
#pragma once

#include <memory>
#include <string>
#include <vector>

#include "format/foreign/model/find.h"
#include "format/io/file_system.h"

namespace ckpt::foreign {

// It reads from the original, which must outlive it. Attachments and other state keep their names.
struct Restyled {
  std::unique_ptr<Source> source;
  std::vector<std::string> losses;
};

[[nodiscard]] Result<Restyled> restyle_as_hf(FileSystem& fs, const Source& source, const FoundGpt2& model);

// The groups' options and the original's metadata are under "source" in the metadata.
[[nodiscard]] Result<Restyled> restyle_as_llmc(FileSystem& fs, const Source& source, const FoundGpt2& model);

}  // namespace ckpt::foreign
