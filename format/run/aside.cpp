#include "format/run/aside.h"

#include <algorithm>

#include "format/io/files.h"
#include "format/run/line_log.h"
#include "format/run/survey.h"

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

// A name that is taken gets a number after it, unless it is among `replaceable`.
Status move_names(FileSystem& fs, const Path& folder, const std::vector<std::string>& names, const Path& target,
                  const std::vector<std::string>& replaceable = {}) {
  for (const std::string& name : names) {
    std::string free = name;
    for (int number = 2;
         std::ranges::count(replaceable, free) == 0 && CKPT_TRY(fs.entry(target / free)) != Entry::none;) {
      free = fmt::format("{}.{}", name, number++);
    }
    CKPT_TRY(fs.rename(folder / name, target / free));
  }
  return {};
}

// The names of those among `steps` that `aside` already holds from an earlier save of the run's own.
Result<std::vector<std::string>> own_earlier_copies(FileSystem& fs, const Path& aside,
                                                    std::span<const StepNames> steps) {
  std::vector<std::string> names;
  for (const StepNames& step : steps) {
    const StepNames usual{step.step, {marker_name(step.step)}, {step_file_name(step.step)}};
    if (CKPT_TRY(fs.entry(aside / usual.markers[0])) == Entry::none || step.markers.empty()) continue;
    if (is_own_step(open_step(fs, aside, usual))) names.insert(names.end(), {usual.markers[0], usual.files[0]});
  }
  return names;
}

Status copy_bytes(File& from, std::uint64_t begin, std::uint64_t end, File& to, std::uint64_t place) {
  constexpr std::uint64_t kCopyBytes = 1 << 20;
  for (std::uint64_t offset = begin; offset < end; offset += kCopyBytes) {
    const std::string chunk = CKPT_TRY(read_string(from, offset, std::min(kCopyBytes, end - offset)));
    CKPT_TRY(write_all(to, place + (offset - begin), bytes_of(chunk)));
  }
  return {};
}

// Durably. What an earlier crash has torn keeps a line of its own.
Status append_tail(FileSystem& fs, File& log, std::uint64_t begin, std::uint64_t end, const Path& target) {
  CKPT_TRY(ensure_folder(fs, target));
  const std::unique_ptr<File> kept = CKPT_TRY(fs.open(target / log.path().filename(), Access::update));
  std::uint64_t place = CKPT_TRY(kept->size());
  if (place > 0 && CKPT_TRY(read_string(*kept, place - 1, 1)) != "\n")
    CKPT_TRY(write_all(*kept, place++, bytes_of("\n")));
  CKPT_TRY(copy_bytes(log, begin, end, *kept, place));
  CKPT_TRY(kept->sync());
  return fs.sync_folder(target);
}

// The same as cut_log, into any folder.
Status cut_log_into(FileSystem& fs, const Path& folder, std::optional<std::uint64_t> step, const Path& target) {
  const std::unique_ptr<File> log = CKPT_TRY(fs.open(folder / kLogName, Access::update));
  const std::uint64_t size = CKPT_TRY(log->size());
  const LogCut cut = CKPT_TRY(plan_cut(*log, step));
  if (cut.tail < size) CKPT_TRY(append_tail(fs, *log, cut.tail, size, target));
  if (cut.late.empty()) return log->resize(cut.tail).and_then([&] { return log->sync(); });
  PendingFile shorter = CKPT_TRY(PendingFile::create(fs, folder / kLogName));
  CKPT_TRY(copy_bytes(*log, 0, cut.tail, shorter.file(), 0));
  CKPT_TRY(write_all(shorter.file(), cut.tail, bytes_of(cut.late)));
  return shorter.publish();
}

}  // namespace

Status sync_leftovers(FileSystem& fs, const Path& folder) {
  const Listing listing = CKPT_TRY(list_run(fs, folder));
  if (listing.intent) CKPT_TRY(sync_if_there(fs, folder / kAsideName / listing.intent->folder));
  CKPT_TRY(sync_if_there(fs, folder / kAsideName));
  return fs.sync_folder(folder);
}

Status cut_log(FileSystem& fs, const Path& folder, std::optional<std::uint64_t> step) {
  return cut_log_into(fs, folder, step, folder / kAsideName);
}

Status splice_log(FileSystem& fs, const Path& path, std::uint64_t kept, File& model, std::uint64_t end) {
  const std::unique_ptr<File> log = CKPT_TRY(fs.open(path, Access::update));
  const std::uint64_t size = CKPT_TRY(log->size());
  if (kept == size) {
    CKPT_TRY(copy_bytes(model, kept, end, *log, kept));
    CKPT_TRY(log->sync());
    return kept == 0 ? fs.sync_folder(folder_of(path)) : Status();
  }
  CKPT_TRY(append_tail(fs, *log, kept, size, folder_of(path) / kAsideName));
  PendingFile changed = CKPT_TRY(PendingFile::create(fs, path));
  CKPT_TRY(copy_bytes(model, 0, end, changed.file(), 0));
  return changed.commit();
}

// Files go before markers. The other way round, a crash would leave an unmarked file, which a resume might adopt
// although its marker had disowned it.
Status move_aside(FileSystem& fs, const Path& folder, std::span<const StepNames> steps) {
  const Path aside = folder / kAsideName;
  if (steps.empty()) return {};
  CKPT_TRY(ensure_folder(fs, aside));
  const std::vector<std::string> replaceable = CKPT_TRY(own_earlier_copies(fs, aside, steps));
  for (const StepNames& step : steps) CKPT_TRY(move_names(fs, folder, step.files, aside, replaceable));
  CKPT_TRY(fs.sync_folder(aside));
  if (std::ranges::all_of(steps, [](const StepNames& step) { return step.markers.empty(); })) return {};
  CKPT_TRY(fs.sync_folder(folder));
  for (const StepNames& step : steps) CKPT_TRY(move_names(fs, folder, step.markers, aside, replaceable));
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
  CKPT_TRY(fs.sync_folder(target));
  CKPT_TRY(cut_log_into(fs, folder, intent.step, target));
  std::vector<Rollback> rollbacks = CKPT_TRY(read_rollbacks(fs, folder));
  if (std::ranges::count(rollbacks, intent.id, &Rollback::id) == 0) rollbacks.push_back({intent.step, intent.id});
  CKPT_TRY(publish_text(fs, folder / kRollbacksName, encode_rollbacks(rollbacks)));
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
