// A model seen under another program's conventions. Moments move with their weights.
#pragma once

#include <memory>
#include <string>
#include <vector>

#include "trainer/model/conventions/find.h"
#include "trainer/model/conventions/side_files.h"

namespace ckpt {

// It reads from the original, which must outlive it.
// Attachments and other state keep their names.
struct Restyled {
  std::unique_ptr<Source> source;
  std::vector<std::string> losses;
  std::string model_loss;  // one that counts even if only the model is wanted
};

// Either is Unsupported if that program has no such model.
[[nodiscard]] Result<Restyled> restyle_as_hf(const Source& source, const FoundModel& model);

// The groups' options and the original's metadata are under "source" in the metadata.
[[nodiscard]] Result<Restyled> restyle_as_llmc(const Source& source, const FoundModel& model);

using Shapes = std::map<std::string, Shape>;
[[nodiscard]] Shapes shapes_of(const Catalog& catalog);

// The source with its model as the trainer or transformers has it, with or without the prefix of the model's body:
// whichever has most of the wanted names and shapes. Null unless that has more of them than the source itself.
[[nodiscard]] std::unique_ptr<Source> translate(const Source& source, const Shapes& wanted);

}  // namespace ckpt
