#include "format/run/aside.h"

#include <algorithm>

#include "format/io/files.h"
#include "format/run/line_log.h"

namespace ckpt {

// Files go before markers. The other way round, a crash would leave an unmarked file, which a resume might adopt
// although its marker had disowned it.
Status move_steps(FileSystem& fs, const Path& folder, std::span<const StepNames> steps, const Path& target) {
  if (steps.empty()) return {};
  CKPT_TRY(make_folders(fs, target));
  for (const auto kind : {&StepNames::files, &StepNames::markers}) {
    if (kind == &StepNames::markers) CKPT_TRY(fs.sync_folder(folder));
    for (const StepNames& step : steps) {
      for (const std::string& name : step.*kind) CKPT_TRY(fs.rename(folder / name, target / name));
    }
    CKPT_TRY(fs.sync_folder(target));
  }
  return {};
}

Status copy_log_tail(FileSystem& fs, File& log, std::uint64_t start, const Path& target) {
  constexpr std::uint64_t kChunkBytes = 1 << 20;
  const std::uint64_t size = CKPT_TRY(log.size());
  if (start == size) return {};
  CKPT_TRY(make_folders(fs, target));
  PendingFile tail = CKPT_TRY(PendingFile::create(fs, target / kLogName));
  for (std::uint64_t offset = start; offset < size; offset += kChunkBytes) {
    const std::string chunk = CKPT_TRY(read_string(log, offset, std::min(kChunkBytes, size - offset)));
    CKPT_TRY(write_all(tail.file(), offset - start, bytes_of(chunk)));
  }
  return tail.commit();
}

Status finish_rollback(FileSystem& fs, const Path& folder, const Listing& listing) {
  const Intent& intent = listing.intent.value();
  const Path target = folder / kAsideName / intent.folder;
  CKPT_TRY(remove_temporaries(fs, target));
  const auto later = std::ranges::upper_bound(listing.steps, intent.step, {}, &StepNames::step);
  CKPT_TRY(move_steps(fs, folder, {later, listing.steps.end()}, target));

  const std::unique_ptr<File> log = CKPT_TRY(fs.open(folder / kLogName, Access::update));
  const std::uint64_t end = CKPT_TRY(log_end(*log, intent.step));
  CKPT_TRY(copy_log_tail(fs, *log, end, target));
  CKPT_TRY(log->resize(end));
  CKPT_TRY(log->sync());

  CKPT_TRY(fs.sync_folder(folder));
  CKPT_TRY(fs.remove(folder / kIntentName));
  // An intent that came back after a power cut would take away the steps saved from now on.
  return fs.sync_folder(folder);
}

Status remove_temporaries(FileSystem& fs, const Path& target) {
  if (CKPT_TRY(fs.entry(target)) != Entry::folder) return {};
  const Listing listing = CKPT_TRY(list_run(fs, target));
  for (const std::string& name : listing.temporaries) CKPT_TRY(fs.remove(target / name));
  return {};
}

}  // namespace ckpt
