#include "format/open.h"

#include "format/file/lookalike.h"
#include "format/foreign/llmc.h"
#include "format/foreign/llmc_header.h"
#include "format/io/files.h"

namespace ckpt {
namespace {

Result<std::unique_ptr<Source>> open_file(FileSystem& fs, const Path& path) {
  std::unique_ptr<File> file = CKPT_TRY(fs.open(path, Access::read));
  const std::string start = CKPT_TRY(read_start(*file, kSniffBytes));
  if (llmc_magic(start) == kLlmcModelMagic) return open_llmc_model(std::move(file));
  return Reader::open(std::move(file));
}

}  // namespace

Result<std::unique_ptr<Source>> open_latest(FileSystem& fs, const Path& folder, const OpenOptions& options) {
  Survey survey = CKPT_TRY(find_latest(fs, folder, options.check, options.work));
  if (options.on_skip) {
    for (const Skipped& skipped : survey.skipped) options.on_skip(skipped);
  }
  return std::move(survey.chosen->reader);
}

Result<bool> is_run_folder(FileSystem& fs, const Path& path) {
  if (CKPT_TRY(fs.entry(path)) != Entry::folder) return false;
  return list_run(fs, path).map(&Listing::holds_a_run);
}

Result<std::unique_ptr<Source>> open_source(FileSystem& fs, const Path& path, const OpenOptions& options) {
  if (CKPT_TRY(is_run_folder(fs, path))) return open_latest(fs, path, options);
  if (CKPT_TRY(fs.entry(path)) == Entry::folder) {
    return at(path.native(), fail(Code::UnknownFormat, "this folder holds no run. Name a checkpoint file, or a run."));
  }
  return at(path.native(), open_file(fs, path));
}

}  // namespace ckpt
