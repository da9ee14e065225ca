// A model seen under another program's conventions. Moments move with their weights.
#pragma once

#include <memory>
#include <string>
#include <vector>

#include "format/foreign/model/find.h"
#include "format/foreign/model/side_files.h"
#include "format/io/file_system.h"

namespace ckpt::foreign {

// It reads from the original and the FoundModel, which must outlive it.
// Attachments and other state keep their names.
struct Restyled {
  std::unique_ptr<Source> source;
  std::vector<std::string> losses;
  SideFiles files;  // to be written beside it; none is among its attachments
};

// Either is Unsupported if that program has no such model.
[[nodiscard]] Result<Restyled> restyle_as_hf(FileSystem& fs, const Source& source, const FoundModel& model);

// The groups' options and the original's metadata are under "source" in the metadata.
[[nodiscard]] Result<Restyled> restyle_as_llmc(FileSystem& fs, const Source& source, const FoundModel& model);

}  // namespace ckpt::foreign
