#include "format/run/aside.h"

#include <algorithm>

#include "format/io/files.h"
#include "format/run/line_log.h"

namespace ckpt {
namespace {

// One that is there already is durable, by sync_leftovers.
Status ensure_folder(FileSystem& fs, const Path& folder) {
  if (CKPT_TRY(fs.entry(folder)) == Entry::folder) return {};
  CKPT_TRY(ensure_folder(fs, folder_of(folder)));
  CKPT_TRY(fs.make_folder(folder));
  return fs.sync_folder(folder_of(folder));
}

Status sync_if_there(FileSystem& fs, const Path& folder) {
  return CKPT_TRY(fs.entry(folder)) == Entry::folder ? fs.sync_folder(folder) : Status();
}

Status move_names(FileSystem& fs, const Path& folder, const std::vector<std::string>& names, const Path& target) {
  for (const std::string& name : names) CKPT_TRY(fs.rename(folder / name, target / name));
  return {};
}

// Publishes the bytes of the log from `start` on in `target`, which is left unsynced.
Status copy_log_tail(FileSystem& fs, File& log, std::uint64_t start, const Path& target) {
  constexpr std::uint64_t kCopyBytes = 1 << 20;
  const std::uint64_t size = CKPT_TRY(log.size());
  if (start == size) return {};
  PendingFile tail = CKPT_TRY(PendingFile::create(fs, target / kLogName));
  for (std::uint64_t offset = start; offset < size; offset += kCopyBytes) {
    const std::string chunk = CKPT_TRY(read_string(log, offset, std::min(kCopyBytes, size - offset)));
    CKPT_TRY(write_all(tail.file(), offset - start, bytes_of(chunk)));
  }
  return tail.publish();
}

}  // namespace

Status sync_leftovers(FileSystem& fs, const Path& folder) {
  const Listing listing = CKPT_TRY(list_run(fs, folder));
  if (listing.intent) CKPT_TRY(sync_if_there(fs, folder / kAsideName / listing.intent->folder));
  CKPT_TRY(sync_if_there(fs, folder / kAsideName));
  return fs.sync_folder(folder);
}

Status save_log_tail(FileSystem& fs, const Path& folder, File& log, std::uint64_t start) {
  CKPT_TRY(ensure_folder(fs, folder / kAsideName));
  CKPT_TRY(copy_log_tail(fs, log, start, folder / kAsideName));
  return fs.sync_folder(folder / kAsideName);
}

// Files go before markers. The other way round, a crash would leave an unmarked file, which a resume might adopt
// although its marker had disowned it.
Status move_aside(FileSystem& fs, const Path& folder, std::span<const StepNames> steps) {
  const Path aside = folder / kAsideName;
  if (steps.empty()) return {};
  CKPT_TRY(ensure_folder(fs, aside));
  for (const StepNames& step : steps) CKPT_TRY(move_names(fs, folder, step.files, aside));
  CKPT_TRY(fs.sync_folder(aside));
  if (std::ranges::all_of(steps, [](const StepNames& step) { return step.markers.empty(); })) return {};
  CKPT_TRY(fs.sync_folder(folder));
  for (const StepNames& step : steps) CKPT_TRY(move_names(fs, folder, step.markers, aside));
  return fs.sync_folder(aside);
}

// The intent hides the later steps until all of this is durable, so they may move in any order.
Status finish_rollback(FileSystem& fs, const Path& folder, const Listing& listing) {
  const Intent& intent = listing.intent.value();
  const Path target = folder / kAsideName / intent.folder;
  CKPT_TRY(ensure_folder(fs, target));
  CKPT_TRY(remove_temporaries(fs, target));
  for (const StepNames& step : listing.steps) {
    if (!listing.rolled_back(step.step)) continue;
    CKPT_TRY(move_names(fs, folder, step.files, target));
    CKPT_TRY(move_names(fs, folder, step.markers, target));
  }
  const std::unique_ptr<File> log = CKPT_TRY(fs.open(folder / kLogName, Access::update));
  const std::uint64_t end = CKPT_TRY(log_end(*log, intent.step));
  CKPT_TRY(copy_log_tail(fs, *log, end, target));
  CKPT_TRY(fs.sync_folder(target));

  CKPT_TRY(log->resize(end));
  CKPT_TRY(log->sync());
  CKPT_TRY(fs.sync_folder(folder));
  // If a power cut brings the intent back, it finds nothing left to do: a resume syncs the folder before any save.
  return fs.remove(folder / kIntentName);
}

Status remove_temporaries(FileSystem& fs, const Path& target) {
  if (CKPT_TRY(fs.entry(target)) != Entry::folder) return {};
  const Listing listing = CKPT_TRY(list_run(fs, target));
  for (const std::string& name : listing.temporaries) CKPT_TRY(fs.remove(target / name));
  return {};
}

}  // namespace ckpt
