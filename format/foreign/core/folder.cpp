#include "format/foreign/core/folder.h"

#include <algorithm>

#include "format/file/lookalike.h"
#include "format/foreign/core/limits.h"
#include "format/foreign/torch/load.h"
#include "format/foreign/torch/zip.h"

namespace ckpt::foreign {
namespace {

Status check_torch_file(Store& store, const Window& file) {
  const std::string start = CKPT_TRY(store.sniff(file));
  if (looks_like_zip(start)) {
    const Result<Zip> zip = read_zip(store, file);
    return zip || zip.error().code == Code::Unsupported ? Status() : Failure(zip.error());
  }
  const Failure lookalike = not_a_checkpoint(start);
  return lookalike.value().code == Code::UnknownFormat ? Status() : lookalike;
}

}  // namespace

Result<std::vector<std::string>> list_side_files(FileSystem& fs, const Path& folder,
                                                 const std::function<bool(const std::string&)>& skip) {
  std::vector<std::string> files;
  std::vector<Path> pending{""};
  for (std::uint64_t seen = 0; !pending.empty();) {
    const Path inner = std::move(pending.back());
    pending.pop_back();
    for (const std::string& name : CKPT_TRY(fs.list(folder / inner))) {
      if (++seen > kMaxFiles) {
        return fail(Code::TooManyValues, "the folder has more files than the limit of {}. Name the weights' file.",
                    with_commas(kMaxFiles));
      }
      if (skip(inner / name)) continue;
      const Entry entry = CKPT_TRY(fs.entry(folder / inner / name));
      if (entry == Entry::file) files.push_back(inner / name);
      if (entry == Entry::folder && !name.starts_with('.')) pending.push_back(inner / name);
    }
  }
  std::ranges::sort(files);
  return files;
}

Status attach_files(Import& import, const Path& folder, const std::vector<std::string>& names) {
  for (const std::string& name : names) {
    const Path path = folder / name;
    const Window file = CKPT_TRY(import.store().add_file(path));
    CKPT_TRY(import.add_attachment(name, file));
    if (!name.ends_with(".pt") && !name.ends_with(".pth") && name != "training_args.bin") continue;
    if (Status whole = at(path.native(), check_torch_file(import.store(), file)); !whole) {
      whole.error().name = name;
      whole.error().message = say("{}: ", name) + whole.error().message;
      import.add_problem(whole.error());
    }
  }
  return {};
}

Result<Window> add_shard(Store& store, const Path& folder, const std::string& name) {
  if (!stays_inside(name)) {
    return fail(Code::MalformedFile, "the index names the file {}, which is outside its folder.", name);
  }
  if (CKPT_TRY(store.fs().entry(folder / name)) != Entry::file) {
    return fail(Code::MissingShard, "{} is missing. Copy or download the whole folder again.", name);
  }
  return store.add_file(folder / name);
}

}  // namespace ckpt::foreign
