#include "format/foreign/common/replace.h"

#include <fnmatch.h>

#include <algorithm>
#include <map>

#include "format/io/files.h"
#include "format/io/temporary.h"

namespace ckpt::foreign {
namespace {

// The files of a Hugging Face model, of a Trainer's checkpoint and of an llm.c run. Left over from an older conversion,
// they would be read as part of the new one.
bool is_checkpoint_member(const std::string& name) {
  const auto patterns = {"model.safetensors",
                         "model-*-of-*.safetensors",
                         "model.safetensors.index.json",
                         "pytorch_model.bin",
                         "pytorch_model-*-of-*.bin",
                         "pytorch_model.bin.index.json",
                         "adapter_model.safetensors",
                         "adapter_model.bin",
                         "adapter_config.json",
                         "config.json",
                         "generation_config.json",
                         "tokenizer.json",
                         "tokenizer.model",
                         "tokenizer_config.json",
                         "special_tokens_map.json",
                         "added_tokens.json",
                         "vocab.json",
                         "merges.txt",
                         "chat_template.jinja",
                         "optimizer.pt",
                         "scheduler.pt",
                         "scaler.pt",
                         "rng_state*.pth",
                         "trainer_state.json",
                         "training_args.bin",
                         "ckpt_extra.pt",
                         "model_[0-9]*.bin",
                         "state_[0-9]*.bin",
                         "DONE_[0-9]*"};
  return std::ranges::any_of(patterns, [&](const char* one) { return fnmatch(one, name.c_str(), FNM_PATHNAME) == 0; });
}

Status check_replaceable(FileSystem& fs, const Path& path, const std::set<std::string>& names, const Path& inner = "") {
  if (CKPT_TRY(fs.entry(path / inner)) != Entry::folder) return {};
  std::vector<std::string> entries = CKPT_TRY(fs.list(path / inner));
  std::ranges::sort(entries, std::greater());
  for (const std::string& entry : entries) {
    const std::string name = inner / entry;
    const auto below = names.lower_bound(name + "/");
    if (below != names.end() && below->starts_with(name + "/")) {
      CKPT_TRY(check_replaceable(fs, path, names, name));
    } else if (CKPT_TRY(fs.entry(path / name)) == Entry::folder ||
               !(names.contains(name) || is_checkpoint_member(name))) {
      return at(path.native(),
                fail(Code::AlreadyExists,
                     "replacing this folder would delete {}, which is no part of a converted checkpoint. "
                     "Move that away, or choose another folder.",
                     name));
    }
  }
  return {};
}

// Afterwards `made` is what had the name, if anything. Where names cannot be swapped, as on NFS, the old folder steps
// aside for a moment, under a name that nothing clears.
Status swap_in(FileSystem& fs, const Path& made, const Path& path) {
  if (CKPT_TRY(fs.entry(path)) == Entry::none) return fs.rename(made, path);
  if (Status swapped = fs.exchange(made, path); swapped || swapped.error().code != Code::Unsupported) return swapped;
  const Path old = temporary_path(path).replace_extension(".old");
  CKPT_TRY(fs.rename(path, old));
  Status moved = fs.rename(made, path);
  std::ignore = fs.rename(old, moved ? made : path);
  return moved;
}

// Of the order in which a folder's files appear: what makes it a checkpoint comes last.
std::pair<int, std::string> turn_of(const std::string& name) {
  const bool completes = name.starts_with("DONE_") || name == ".metadata" || name == "trainer_state.json";
  const bool is_weights = name.find("model") != name.npos && !name.starts_with("tokenizer");
  return {completes ? 3 : !is_weights ? 0 : name.ends_with(".json") ? 2 : 1, name};
}

}  // namespace

Status upload_folder(FileSystem& fs, const Path& path, const std::set<std::string>& names,
                     const std::function<Status(const std::string& name, File&)>& fill) {
  CKPT_TRY(check_replaceable(fs, path, names));
  std::map<std::pair<int, std::string>, PendingFile> made;
  for (const std::string& name : names) {
    PendingFile pending = CKPT_TRY(PendingFile::create(fs, path / name));
    CKPT_TRY(fill(name, made.emplace(turn_of(name), std::move(pending)).first->second.file()));
  }
  CKPT_TRY(check_replaceable(fs, path, names));
  const Entry found = CKPT_TRY(fs.entry(path));
  if (found == Entry::file) CKPT_TRY(fs.remove(path));
  std::vector<std::string> old = found == Entry::folder ? CKPT_TRY(fs.list(path)) : std::vector<std::string>();
  std::ranges::sort(old, std::greater(), turn_of);
  for (const std::string& name : old) CKPT_TRY(fs.remove(path / name));
  for (auto& [turn, pending] : made) CKPT_TRY(pending.commit());
  return {};
}

Status put_folder(FileSystem& fs, const Path& path, const std::set<std::string>& names,
                  const std::function<Status(const Path&)>& fill) {
  CKPT_TRY(check_replaceable(fs, path, names));
  Temporary temporary = CKPT_TRY(make_temporary(fs, path, [&](const Path& fresh) { return fs.make_folder(fresh); }));
  const Path made = temporary.path / "new";
  Status done = [&]() -> Status {
    CKPT_TRY(fs.make_folder(made));
    CKPT_TRY(fill(made));
    CKPT_TRY(check_replaceable(fs, path, names));  // a run may have begun there since
    CKPT_TRY(swap_in(fs, made, path));
    return fs.sync_folder(folder_of(path));
  }();
  temporary.lock.reset();
  std::ignore = remove_tree(fs, temporary.path);
  if (!done && done.error().path.starts_with(made.native())) done.error().path.replace(0, made.native().size(), path);
  return done;
}

}  // namespace ckpt::foreign
