// The one interface to files, on a disk or in a store. Everything above it can run on a simulated disk.
//
// Nothing is durable until it is synced: a file's bytes by File::sync, a name by sync_folder of its folder.
// Every error carries its path.
#pragma once

#include <cstddef>
#include <cstdint>
#include <filesystem>
#include <memory>
#include <optional>
#include <span>
#include <string>
#include <vector>

#include "format/base/result.h"

namespace ckpt {

using Path = std::filesystem::path;

class ObjectStore;

// Whether it has a scheme, and so names no local file. "s3:/bucket/key" counts, since Python's pathlib makes that.
[[nodiscard]] bool is_url(const Path& path);
// A URL stays as it is.
[[nodiscard]] Path absolute_path(const Path& path);
// The same without links, dots and a last slash, by which two paths compare.
[[nodiscard]] Path canonical_path(const Path& path);

// The bytes of a file from `begin` up to `end`.
struct Extent {
  std::uint64_t begin, end;
};

// An uncached file is written fastest from memory whose address equals the file offset modulo this.
inline constexpr std::size_t kBlockBytes = 4096;

// Many threads may read, or write disjoint ranges, at once. Destroying a File closes it and hides any error.
class File {
 public:
  virtual ~File() = default;

  [[nodiscard]] virtual const Path& path() const = 0;
  [[nodiscard]] virtual Result<std::uint64_t> size() = 0;

  // Both may do less than asked, or fail with Interrupted: io/files.h has the loops. A read of 0 is the end.
  [[nodiscard]] virtual Result<std::size_t> read_some(std::uint64_t offset, std::span<std::byte> out) = 0;
  [[nodiscard]] virtual Result<std::size_t> write_some(std::uint64_t offset, std::span<const std::byte> bytes) = 0;

  // As read_exact(), for a part of the tensor at `whole`. A remote file fetches ahead for those who read so.
  [[nodiscard]] virtual Status read_part(Extent whole, std::uint64_t offset, std::span<std::byte> out);

  // Growing reserves the space where the file system can, so that a full disk shows at once.
  [[nodiscard]] virtual Status resize(std::uint64_t bytes) = 0;

  // After a failure, what was written since the last success may be lost even if a later sync succeeds.
  [[nodiscard]] virtual Status sync() = 0;
  [[nodiscard]] virtual Status close() = 0;
};

// For a file that is only read.
class ReadOnlyFile : public File {
 public:
  Result<std::size_t> write_some(std::uint64_t, std::span<const std::byte>) final { return refusal(); }
  Status resize(std::uint64_t) final { return refusal(); }
  Status sync() final { return {}; }
  Status close() final { return {}; }

 private:
  Failure refusal() const { return at(path().native(), fail(Code::PermissionDenied, "this can only be read.")); }
};

// Held until it is destroyed or its process dies. Closing the file elsewhere does not end it, and no fork inherits it.
class Lock {
 public:
  virtual ~Lock() = default;
};

enum class Access {
  read,
  create,           // a new file, or AlreadyExists
  create_uncached,  // the same, and its bytes stay out of the page cache
  join_uncached,    // to write such a file that another process has made, and not to read it
  update,           // read and write, creating the file if need be
};

enum class Entry { none, file, folder };

class FileSystem {
 public:
  virtual ~FileSystem() = default;

  [[nodiscard]] virtual Result<std::unique_ptr<File>> open(const Path& path, Access access) = 0;
  [[nodiscard]] virtual Result<Entry> entry(const Path& path) = 0;
  [[nodiscard]] virtual Result<std::vector<std::string>> list(const Path& folder) = 0;  // names, in any order
  [[nodiscard]] virtual Status make_folder(const Path& path) = 0;                       // or AlreadyExists
  [[nodiscard]] virtual Status rename(const Path& from, const Path& to) = 0;            // atomic; replaces a file
  [[nodiscard]] virtual Status remove(const Path& path) = 0;                            // a file or an empty folder
  [[nodiscard]] virtual Status sync_folder(const Path& folder) = 0;

  // Gives `to` the permissions of `from`, if that exists and the file system has such.
  virtual void copy_permissions(const Path& /*from*/, const Path& /*to*/) {}

  // Swaps two names, of files or folders, in one step. Fails with Unsupported where the file system cannot.
  [[nodiscard]] virtual Status exchange(const Path& one, const Path& other) = 0;

  // Creates the file if need be. Fails with Locked, without waiting, if another holds it, in this process or any.
  [[nodiscard]] virtual Result<std::unique_ptr<Lock>> lock(const Path& path) = 0;

  // One of any number of locks on a file that exists, for those who read it. It needs no permission to write.
  [[nodiscard]] virtual Result<std::unique_ptr<Lock>> lock_shared(const Path& path) {
    return at(path.native(), fail(Code::Unsupported, "this file system has no shared locks."));
  }
  // Whether anybody has a lock of either kind on it. Asking takes none, and so keeps nobody out.
  [[nodiscard]] virtual bool is_locked(const Path& /*path*/) { return false; }

  [[nodiscard]] virtual bool is_link(const Path& /*path*/) { return false; }

  // When the file was last written, in seconds since 1970, if that is known.
  [[nodiscard]] virtual std::optional<double> modified(const Path& /*path*/) { return std::nullopt; }

  // A view for the paths that start with `folder`. They stay within the folder that has that name now, whatever becomes
  // of the name or of the working directory.
  [[nodiscard]] virtual Result<std::shared_ptr<FileSystem>> pin(const Path& folder) = 0;

  // Null unless the path names an object. Those are read as files are, but written only through the store.
  [[nodiscard]] virtual Result<std::shared_ptr<ObjectStore>> store_of(const Path& /*path*/) { return nullptr; }
};

[[nodiscard]] FileSystem& posix_file_system();
// For any PATH: that one, or S3 as the environment describes it.
[[nodiscard]] FileSystem& any_file_system();

}  // namespace ckpt
