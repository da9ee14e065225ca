// What is built from the file-system interface: whole reads and writes, and files that appear whole or not at all.
#pragma once

#include <functional>
#include <string>
#include <string_view>

#include "format/io/file_system.h"

namespace ckpt {

[[nodiscard]] inline std::span<const std::byte> bytes_of(std::string_view text) {
  return std::as_bytes(std::span(text));
}
[[nodiscard]] inline std::span<std::byte> writable_bytes_of(std::string& text) {
  return std::as_writable_bytes(std::span(text));
}

// Fails with Truncated if the file ends first.
[[nodiscard]] Status read_exact(File& file, std::uint64_t offset, std::span<std::byte> out);
[[nodiscard]] Result<std::string> read_string(File& file, std::uint64_t offset, std::size_t bytes);
// The first `bytes` of the file, or all of it if it is shorter.
[[nodiscard]] Result<std::string> read_start(File& file, std::size_t bytes);
// Fails with FileTooLarge, before reading, past `max_bytes`.
[[nodiscard]] Result<std::string> read_whole(File& file, std::uint64_t max_bytes);
[[nodiscard]] Result<std::string> read_whole(FileSystem& fs, const Path& path, std::uint64_t max_bytes);

// 0 if it cannot be opened.
[[nodiscard]] std::uint64_t size_or_zero(FileSystem& fs, const Path& path);

[[nodiscard]] Status write_all(File& file, std::uint64_t offset, std::span<const std::byte> bytes);

[[nodiscard]] Path folder_of(const Path& path);

// Makes the folder and any missing parents, durably.
[[nodiscard]] Status make_folders(FileSystem& fs, const Path& folder);

// Removes a file, or a folder with all that it holds. A link is removed, never followed.
[[nodiscard]] Status remove_tree(FileSystem& fs, const Path& path);

class Upload;

// The one way to make a file. On a disk it has a temporary name (temporary.h), and is removed again unless it is
// committed; readers of an old file keep its bytes. In a store it is an Upload.
class PendingFile {
 public:
  [[nodiscard]] static Result<PendingFile> create(FileSystem& fs, Path destination, Access access = Access::create);
  PendingFile(PendingFile&&) = default;
  ~PendingFile();

  [[nodiscard]] File& file() const { return *file_; }
  // The same, or null on a disk.
  [[nodiscard]] Upload* upload() const;

  // Removes the file's name, and hands over what was written, which takes room until it is cut or closed. May be null.
  [[nodiscard]] std::unique_ptr<File> abandon();

  // Syncs and renames to the destination. After a power cut the name has all the new bytes, or is as it was.
  [[nodiscard]] Status publish();
  // The same, and syncs the folder: the name has the new bytes for good.
  [[nodiscard]] Status commit();

 private:
  PendingFile(FileSystem& fs, Path destination, std::unique_ptr<File> file, std::unique_ptr<Lock> lock)
      : fs_(fs), destination_(std::move(destination)), file_(std::move(file)), lock_(std::move(lock)) {}

  FileSystem& fs_;
  Path destination_;
  std::unique_ptr<File> file_;  // null once it has its name
  std::unique_ptr<Lock> lock_;
};

// Asked after the system has failed an attempt, the first being 1: whether to make another. Empty means never.
using Retry = std::function<bool(const Error& error, int attempt)>;

template <class Attempt>
[[nodiscard]] auto with_retries(const Retry& retry, const Attempt& attempt) {
  for (int number = 1;; ++number) {
    auto result = attempt();
    if (result || fault_of(result.error().code) != Fault::system || result.error().code == Code::Cancelled || !retry ||
        !retry(result.error(), number)) {
      return result;
    }
  }
}

// A whole file by PendingFile::publish, and by PendingFile::commit.
[[nodiscard]] Status publish_text(FileSystem& fs, const Path& path, std::string_view text);
[[nodiscard]] Status write_atomically(FileSystem& fs, const Path& path, std::string_view text);

}  // namespace ckpt
