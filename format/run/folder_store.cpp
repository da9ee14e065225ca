// A run's steps in a folder, by rename, fsync and a lock.
#include <utility>

#include "format/io/temporary.h"
#include "format/run/aside.h"
#include "format/run/line_log.h"
#include "format/run/ownership.h"
#include "format/run/step_store.h"

namespace ckpt {
namespace {

// Errors that have a cause of their own pass through; any other means that the mount lacks the operation.
Failure unfit(const Path& folder, Error error) {
  if (error.code == Code::Locked) {
    return at(folder.native(),
              fail(Code::Locked, "another writer is using this run: {} Wait for it, or stop it.", error.message));
  }
  if (error.code == Code::IoError) {
    error.code = Code::UnfitFileSystem;
    error.message +=
        " A run needs rename, fsync and locks: choose a folder on another file system. If this is a "
        "mounted bucket, name it as s3://BUCKET/KEY.";
  }
  if (fault_of(error.code) == Fault::system) error.path = folder;
  return Failure(std::move(error));
}

class FolderStore final : public StepStore {
 public:
  FolderStore(std::shared_ptr<FileSystem> pinned, Path folder, std::unique_ptr<Lock> lock)
      : StepStore(std::move(pinned), std::move(folder)), lock_(std::move(lock)) {}

  // Whatever this object has done since it was opened may have failed half way, just as another writer's work may.
  Status recover() override {
    log_.reset();
    stray_marker_.reset();
    if (!std::exchange(just_opened_, false)) CKPT_TRY(sync_leftovers(files(), path()));
    CKPT_TRY(open_events());
    CKPT_TRY(remove_temporaries(files(), path()));
    return remove_temporaries(files(), path() / kAsideName);
  }

  Result<std::optional<Path>> roll_back(Listing& listing, std::uint64_t step) override {
    FileSystem& fs = files();
    const Path aside = path() / kAsideName;
    std::optional<Path> moved_to;
    if (listing.intent) {
      moved_to = aside / listing.intent->folder;
      CKPT_TRY(finish_rollback(fs, path(), listing));
      listing = CKPT_TRY(list_run(fs, path()));
    }
    if (listing.steps.empty() || listing.steps.back().step <= step) return moved_to;
    CKPT_TRY(read_rollbacks(fs, path()));
    std::vector<std::string> taken;
    if (CKPT_TRY(fs.entry(aside)) != Entry::none) taken = CKPT_TRY(fs.list(aside));
    listing.intent = Intent{step, next_rollback_name(taken), random_hex()};
    CKPT_TRY(write_atomically(fs, path() / kIntentName, encode_intent(*listing.intent)));
    CKPT_TRY(finish_rollback(fs, path(), listing));
    return aside / listing.intent->folder;
  }

  Status set_aside(std::span<const StepNames> steps) override { return move_aside(files(), path(), steps); }

  // Somebody may have copied the file here, and not synced it.
  Status adopt(const Marker& marker) override {
    CKPT_TRY(files().open(path() / marker.file, Access::read).and_then(&File::sync));
    return publish_text(files(), path() / marker_name(marker.step), encode_marker(marker));
  }

  Status open_log(std::optional<std::uint64_t> step) override {
    CKPT_TRY(cut_log(files(), path(), step));
    CKPT_TRY(files().sync_folder(path()));
    std::unique_ptr<File> log = CKPT_TRY(files().open(path() / kLogName, Access::update));
    const std::uint64_t end = CKPT_TRY(log->size());
    log_ = std::make_unique<LineLog>(std::move(log), end);
    return {};
  }

  void append_to_log(std::string_view line) override {
    if (log_) log_->append(line);
  }

  void append_to_events(std::string_view line) override {
    if (events_) events_->append(line);
  }

  Status sync_log() override { return log_ ? log_->sync() : Status(); }

  Status put_text(const std::string& name, std::string_view text) override {
    return write_atomically(files(), path() / name, text);
  }

  Status splice_text(const std::string& name, std::uint64_t kept, File& model, std::uint64_t end) override {
    CKPT_TRY(splice_log(files(), path() / name, kept, model, end));
    return name == kEventsName ? open_events() : Status();
  }

  Result<std::string> begin_step(std::uint64_t step, const Retry& retry) override {
    CKPT_TRY(with_retries(retry, [&] { return withdraw_stray_marker().and_then([&] { return sync_log(); }); }));
    return step_file_name(step);
  }

  Result<StepNames> commit(const Marker& marker, const Retry& retry) override {
    const Path place = path() / marker_name(marker.step);
    const Status marked = with_retries(retry, [&] { return write_atomically(files(), place, encode_marker(marker)); });
    if (marked) return StepNames{marker.step, {place.filename()}, {marker.file}};
    stray_marker_ = place;
    std::ignore = files().remove(place);
    return Failure(marked.error());
  }

  Status remove(std::span<const StepNames> steps, std::vector<std::uint64_t>& removed) override {
    return remove_from_folder(files(), path(), steps, removed);
  }

 private:
  Status open_events() {
    std::unique_ptr<File> file = CKPT_TRY(files().open(path() / kEventsName, Access::update));
    const std::uint64_t end = CKPT_TRY(whole_lines_end(*file));
    CKPT_TRY(file->resize(end));
    events_ = std::make_unique<LineLog>(std::move(file), end);
    return {};
  }

  // If its step were saved again, a power cut could bring the old marker back beside the new file.
  Status withdraw_stray_marker() {
    if (!stray_marker_) return {};
    if (CKPT_TRY(files().entry(*stray_marker_)) != Entry::none) CKPT_TRY(files().remove(*stray_marker_));
    CKPT_TRY(files().sync_folder(path()));
    stray_marker_.reset();
    return {};
  }

  std::unique_ptr<Lock> lock_;
  std::unique_ptr<LineLog> log_, events_;
  std::optional<Path> stray_marker_;  // of a commit that failed; it may still be on the disk
  bool just_opened_ = true;
};

}  // namespace

Result<std::unique_ptr<StepStore>> open_folder_store(FileSystem& outside, const Path& folder) {
  CKPT_TRY(make_folders(outside, folder));
  std::shared_ptr<FileSystem> pinned = CKPT_TRY(outside.pin(folder));
  FileSystem& fs = *pinned;
  if (CKPT_TRY(fs.entry(folder / kRunHeadName)) != Entry::none) {
    return at(folder.native(), fail(Code::AlreadyExists,
                                    "this is a bucket's run, mounted or copied as it is. Name the bucket as "
                                    "s3://BUCKET/KEY, or have `ckpt copy` make a run's folder of it."));
  }
  CKPT_TRY(check_logs_are_ours(fs, folder));
  Result<std::unique_ptr<Lock>> lock = fs.lock(folder / kLockName);
  if (!lock) return unfit(folder, std::move(lock.error()));
  const Path probe = folder / kProbeName;
  Status tried = publish_text(fs, probe, "");
  if (tried) tried = fs.remove(probe);
  if (tried) tried = sync_leftovers(fs, folder);
  if (!tried) return unfit(folder, std::move(tried.error()));
  return std::make_unique<FolderStore>(std::move(pinned), folder, std::move(*lock));
}

// The markers go first: a crash in between leaves spare data, never a marker without its data. A reader locks a file
// and then looks for its marker, so either it sees that the marker is gone, or its lock is seen here.
Status remove_from_folder(FileSystem& fs, const Path& folder, std::span<const StepNames> steps,
                          std::vector<std::uint64_t>& removed) {
  const auto unmark = [&](const StepNames& names) -> Status {
    const Marker marker = CKPT_TRY(read_marker(fs, folder, names));
    CKPT_TRY(fs.remove(folder / marker_name(names.step)));
    if (fs.is_locked(folder / marker.file))
      return publish_text(fs, folder / marker_name(names.step), encode_marker(marker));
    removed.push_back(names.step);
    return {};
  };
  Status done;
  for (auto names = steps.begin(); done && names != steps.end(); ++names) done = unmark(*names);
  CKPT_TRY(fs.sync_folder(folder));
  for (const std::uint64_t step : removed) {
    Status gone = fs.remove(folder / step_file_name(step));
    if (!gone && gone.error().code != Code::NotFound) done = std::move(gone);
  }
  return done;
}

}  // namespace ckpt
