#include "format/io/files.h"

#include <algorithm>

#include "format/io/temporary.h"
#include "format/io/upload.h"

namespace ckpt {
namespace {

// Repeats a partial transfer until all of `bytes` are done. A transfer of nothing gives `stalled()`.
template <class Span, class Transfer, class Stalled>
Status transfer_all(std::uint64_t offset, Span bytes, const Transfer& transfer, const Stalled& stalled) {
  while (!bytes.empty()) {
    const Result<std::size_t> done = transfer(offset, bytes);
    if (!done && done.error().code == Code::Interrupted) continue;
    if (!done) return Failure(done.error());
    if (*done == 0) return stalled(offset);
    offset += *done;
    bytes = bytes.subspan(*done);
  }
  return {};
}

}  // namespace

Status read_exact(File& file, std::uint64_t offset, std::span<std::byte> out) {
  return transfer_all(
      offset, out, [&](std::uint64_t from, std::span<std::byte> rest) { return file.read_some(from, rest); },
      [&](std::uint64_t end) {
        return at(file.path().native(),
                  fail(Code::Truncated, "the file is truncated: it has no byte {}. Copy or download it again.",
                       with_commas(end)));
      });
}

Status File::read_part(Extent /*whole*/, std::uint64_t offset, std::span<std::byte> out) {
  return read_exact(*this, offset, out);
}

Result<std::string> read_string(File& file, std::uint64_t offset, std::size_t bytes) {
  std::string text(bytes, '\0');
  CKPT_TRY(read_exact(file, offset, writable_bytes_of(text)));
  return text;
}

Result<std::string> read_start(File& file, std::size_t bytes) {
  const std::uint64_t size = CKPT_TRY(file.size());
  return read_string(file, 0, std::min<std::uint64_t>(size, bytes));
}

Result<std::string> read_whole(FileSystem& fs, const Path& path, std::uint64_t max_bytes) {
  return read_whole(*CKPT_TRY(fs.open(path, Access::read)), max_bytes);
}

Result<std::string> read_whole(File& file, std::uint64_t max_bytes) {
  const std::uint64_t size = CKPT_TRY(file.size());
  if (size > max_bytes) {
    return at(file.path().native(), fail(Code::FileTooLarge, "the file has {}; the limit for its kind is {}.",
                                         human_bytes(size), human_bytes(max_bytes)));
  }
  return read_string(file, 0, size);
}

std::uint64_t size_or_zero(FileSystem& fs, const Path& path) {
  return fs.open(path, Access::read).and_then(&File::size).value_or(0);
}

Status write_all(File& file, std::uint64_t offset, std::span<const std::byte> bytes) {
  return transfer_all(
      offset, bytes, [&](std::uint64_t to, std::span<const std::byte> rest) { return file.write_some(to, rest); },
      [&](std::uint64_t) {
        return at(file.path().native(), fail(Code::IoError, "the system accepts no more bytes."));
      });
}

Path folder_of(const Path& path) {
  const Path parent = (path.has_filename() ? path : path.parent_path()).parent_path();
  return parent.empty() ? Path(".") : parent;
}

Status make_folders(FileSystem& fs, const Path& folder) {
  if (is_url(folder)) return {};
  const Path parent = folder_of(folder);
  const Entry found = CKPT_TRY(fs.entry(folder));
  if (found == Entry::file) {
    return at(folder.native(), fail(Code::AlreadyExists, "this is a file; a folder is needed."));
  }
  if (found == Entry::folder) {
    // Whoever made it may not have synced its name. If that was a writer cut short here, it is still empty; any other
    // folder's parent may be unreadable or on a mount without fsync, which is no reason to refuse it.
    Status synced = fs.sync_folder(parent);
    return synced || CKPT_TRY(fs.list(folder)).empty() ? synced : Status();
  }
  if (parent != folder) CKPT_TRY(make_folders(fs, parent));
  if (Status made = fs.make_folder(folder); !made && made.error().code != Code::AlreadyExists) return made;
  return fs.sync_folder(parent);
}

// Only what cannot be removed as it is gets emptied first.
Status remove_tree(FileSystem& fs, const Path& path) {
  Status removed = fs.remove(path);
  if (removed || removed.error().code != Code::AlreadyExists) return removed;
  for (const std::string& name : CKPT_TRY(fs.list(path))) CKPT_TRY(remove_tree(fs, path / name));
  return fs.remove(path);
}

Result<PendingFile> PendingFile::create(FileSystem& fs, Path destination, Access access) {
  if (std::shared_ptr<ObjectStore> store = CKPT_TRY(fs.store_of(destination))) {
    return PendingFile(fs, destination, std::make_unique<Upload>(std::move(store), destination), nullptr);
  }
  std::unique_ptr<File> file;
  Temporary temporary = CKPT_TRY(make_temporary(fs, destination, [&](const Path& path) {
    return fs.open(path, access).map([&](std::unique_ptr<File> made) { file = std::move(made); });
  }));
  return PendingFile(fs, std::move(destination), std::move(file), std::move(temporary.lock));
}

Upload* PendingFile::upload() const { return dynamic_cast<Upload*>(file_.get()); }

PendingFile::~PendingFile() {
  if (!file_ || upload() != nullptr) return;
  const Path temporary = file_->path();
  file_.reset();
  lock_.reset();
  std::ignore = fs_.remove(temporary);
}

// It is opened anew, since publish() may have closed it.
std::unique_ptr<File> PendingFile::abandon() {
  if (upload() != nullptr) return nullptr;
  const Path temporary = file_->path();
  file_.reset();
  Result<std::unique_ptr<File>> remains = fs_.open(temporary, Access::update);
  std::ignore = fs_.remove(temporary);
  return remains ? std::move(*remains) : nullptr;
}

Status PendingFile::publish() {
  CKPT_TRY(file_->sync());
  CKPT_TRY(file_->close());
  if (upload() == nullptr) CKPT_TRY(fs_.rename(file_->path(), destination_));
  file_.reset();
  lock_.reset();
  return {};
}

Status PendingFile::commit() {
  CKPT_TRY(publish());
  return fs_.sync_folder(folder_of(destination_));
}

Status publish_text(FileSystem& fs, const Path& path, std::string_view text) {
  PendingFile pending = CKPT_TRY(PendingFile::create(fs, path));
  CKPT_TRY(write_all(pending.file(), 0, bytes_of(text)));
  return pending.publish();
}

Status write_atomically(FileSystem& fs, const Path& path, std::string_view text) {
  CKPT_TRY(publish_text(fs, path, text));
  return fs.sync_folder(folder_of(path));
}

}  // namespace ckpt
