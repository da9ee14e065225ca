#include <fcntl.h>
#include <sys/stat.h>
#include <unistd.h>

#include <atomic>
#include <cerrno>
#include <mutex>
#include <set>
#include <system_error>
#include <utility>

#include "format/io/file_system.h"

namespace ckpt {
namespace {

Code code_of(int number) {
  switch (number) {
    case ENOENT:
    case ENOTDIR:
      return Code::NotFound;
    case EEXIST:
    case ENOTEMPTY:
      return Code::AlreadyExists;
    case EACCES:
    case EPERM:
    case EROFS:
      return Code::PermissionDenied;
    case ENOSPC:
    case EDQUOT:
    case EFBIG:
      return Code::DiskFull;
    case EINTR:
      return Code::Interrupted;
    case ENOMEM:
      return Code::OutOfMemory;
    default:
      return Code::IoError;
  }
}

Failure refusal(const Path& path, std::string_view action, int number = errno) {
  return at(path.native(), fail(code_of(number), "cannot {}: {}.", action, std::generic_category().message(number)));
}

class Descriptor {
 public:
  // Permissions follow the umask. O_NONBLOCK keeps a named pipe from hanging the call; files ignore it.
  Descriptor(const Path& path, int flags)
      : number_(static_cast<int>(TEMP_FAILURE_RETRY(::open(path.c_str(), flags | O_CLOEXEC | O_NONBLOCK, 0666)))) {}
  Descriptor() = default;
  Descriptor(Descriptor&& other) noexcept : number_(std::exchange(other.number_, -1)) {}
  ~Descriptor() { close(); }

  [[nodiscard]] int get() const { return number_; }
  [[nodiscard]] bool valid() const { return number_ >= 0; }
  bool close() { return !valid() || ::close(std::exchange(number_, -1)) == 0; }

 private:
  int number_ = -1;
};

class PosixFile final : public File {
 public:
  // Some file systems refuse direct I/O when it is opened, others when it is first used.
  PosixFile(Path path, Descriptor descriptor, bool uncached)
      : path_(std::move(path)),
        descriptor_(std::move(descriptor)),
        direct_(uncached ? Descriptor(path_, O_WRONLY | O_DIRECT) : Descriptor()),
        uncached_(uncached),
        direct_works_(direct_.valid()) {}

  [[nodiscard]] const Path& path() const override { return path_; }

  Result<std::uint64_t> size() override {
    struct stat status {};
    if (fstat(descriptor_.get(), &status) != 0) return refusal(path_, "read the size");
    return status.st_size;
  }

  Result<std::size_t> read_some(std::uint64_t offset, std::span<std::byte> out) override {
    const ssize_t done = pread(descriptor_.get(), out.data(), out.size(), static_cast<off_t>(offset));
    if (done < 0) return refusal(path_, "read");
    return done;
  }

  // Uncached, a ragged start or end goes through the cache on its own, and the whole blocks between go past it.
  Result<std::size_t> write_some(std::uint64_t offset, std::span<const std::byte> bytes) override {
    if (!uncached_ || bytes.size() < kBlockBytes) return write_through(descriptor_, offset, bytes);
    if (offset % kBlockBytes != 0) {
      return write_through(descriptor_, offset, bytes.first(kBlockBytes - offset % kBlockBytes));
    }
    bytes = bytes.first(bytes.size() - bytes.size() % kBlockBytes);
    if (direct_works_ && reinterpret_cast<std::uintptr_t>(bytes.data()) % kBlockBytes == 0) {
      const ssize_t done = pwrite(direct_.get(), bytes.data(), bytes.size(), static_cast<off_t>(offset));
      if (done >= 0) return done;
      if (errno != EINVAL) return refusal(path_, "write");
      direct_works_ = false;
    }
    return write_and_evict(offset, bytes);
  }

  Status resize(std::uint64_t bytes) override {
    const auto length = static_cast<off_t>(bytes);
    if (bytes > 0 && TEMP_FAILURE_RETRY(fallocate(descriptor_.get(), 0, 0, length)) != 0 &&
        code_of(errno) == Code::DiskFull) {
      const int number = errno;
      return refusal(path_, "reserve " + human_bytes(bytes), number);
    }
    if (TEMP_FAILURE_RETRY(ftruncate(descriptor_.get(), length)) != 0) return refusal(path_, "resize");
    return {};
  }

  Status sync() override {
    if (TEMP_FAILURE_RETRY(fsync(descriptor_.get())) != 0) return refusal(path_, "sync");
    return {};
  }

  Status close() override {
    if (!direct_.close() || !descriptor_.close()) return refusal(path_, "close");
    return {};
  }

 private:
  Result<std::size_t> write_through(const Descriptor& target, std::uint64_t offset, std::span<const std::byte> bytes) {
    const ssize_t done = pwrite(target.get(), bytes.data(), bytes.size(), static_cast<off_t>(offset));
    if (done < 0) return refusal(path_, "write");
    return done;
  }

  // Only clean pages can be evicted. A write error that the wait reports will not be reported by fsync again.
  Result<std::size_t> write_and_evict(std::uint64_t offset, std::span<const std::byte> bytes) {
    const auto done = static_cast<off_t>(CKPT_TRY(write_through(descriptor_, offset, bytes)));
    const unsigned wait = SYNC_FILE_RANGE_WAIT_BEFORE | SYNC_FILE_RANGE_WRITE | SYNC_FILE_RANGE_WAIT_AFTER;
    if (sync_file_range(descriptor_.get(), static_cast<off_t>(offset), done, wait) != 0 && errno != ENOSYS &&
        errno != EINVAL) {
      return refusal(path_, "write");
    }
    posix_fadvise(descriptor_.get(), static_cast<off_t>(offset), done, POSIX_FADV_DONTNEED);
    return done;
  }

  Path path_;
  Descriptor descriptor_;
  Descriptor direct_;
  bool uncached_;
  std::atomic<bool> direct_works_;
};

// A POSIX record lock: it works over NFS, and unlike flock it is not inherited, so a forked data loader that
// outlives its trainer does not keep the folder locked. Such a lock does not exclude its own process, and closing any
// descriptor of the file drops it; so the process also keeps a list of what it holds, and looks there before opening.
class PosixLock final : public Lock {
 public:
  static Result<std::unique_ptr<Lock>> take(const Path& path) {
    std::error_code error;
    Path real = std::filesystem::weakly_canonical(path, error);
    if (error) return refusal(path, "lock", error.value());
    const std::lock_guard guard(mutex());
    if (held().contains(real)) return at(path.native(), fail(Code::Locked, "this process already holds the lock."));
    Descriptor descriptor(path, O_RDWR | O_CREAT);
    if (!descriptor.valid()) return refusal(path, "open");
    struct flock whole {};
    whole.l_type = F_WRLCK;
    if (fcntl(descriptor.get(), F_SETLK, &whole) != 0) {
      if (errno != EAGAIN && errno != EACCES) return refusal(path, "lock");
      const bool known = fcntl(descriptor.get(), F_GETLK, &whole) == 0 && whole.l_type != F_UNLCK && whole.l_pid > 0;
      return at(path.native(), fail(Code::Locked, "{} holds the lock.",
                                    known ? say("process {}", whole.l_pid) : std::string("another process")));
    }
    held().insert(real);
    return std::make_unique<PosixLock>(std::move(real), std::move(descriptor));
  }

  PosixLock(Path path, Descriptor descriptor) : path_(std::move(path)), descriptor_(std::move(descriptor)) {}
  ~PosixLock() override {
    const std::lock_guard guard(mutex());
    descriptor_.close();
    held().erase(path_);
  }

 private:
  static std::mutex& mutex() {
    static std::mutex one;
    return one;
  }
  static std::set<Path>& held() {
    static std::set<Path> paths;
    return paths;
  }

  Path path_;
  Descriptor descriptor_;
};

class PosixFileSystem final : public FileSystem {
 public:
  Result<std::unique_ptr<File>> open(const Path& path, Access access) override {
    const int flags = access == Access::read            ? O_RDONLY
                      : access == Access::update        ? O_RDWR | O_CREAT
                      : access == Access::join_uncached ? O_WRONLY
                                                        : O_RDWR | O_CREAT | O_EXCL;
    Descriptor descriptor(path, flags);
    struct stat status {};
    if (!descriptor.valid() || fstat(descriptor.get(), &status) != 0) {
      return refusal(path, (flags & O_CREAT) == 0 ? "open" : "create");
    }
    if (!S_ISREG(status.st_mode)) {
      return at(path.native(), fail(Code::IoError, "this is a {}; a regular file is needed.",
                                    S_ISDIR(status.st_mode) ? "folder" : "pipe or a device"));
    }
    return std::make_unique<PosixFile>(path, std::move(descriptor),
                                       access == Access::create_uncached || access == Access::join_uncached);
  }

  Result<Entry> entry(const Path& path) override {
    struct stat status {};
    if (stat(path.c_str(), &status) == 0) return S_ISDIR(status.st_mode) ? Entry::folder : Entry::file;
    if (code_of(errno) == Code::NotFound) return Entry::none;
    return refusal(path, "look it up");
  }

  Result<std::vector<std::string>> list(const Path& folder) override {
    std::vector<std::string> names;
    std::error_code error;
    for (std::filesystem::directory_iterator next(folder, error), end; !error && next != end; next.increment(error)) {
      names.push_back(next->path().filename());
    }
    if (error) return refusal(folder, "list", error.value());
    return names;
  }

  Status make_folder(const Path& path) override {
    if (mkdir(path.c_str(), 0777) != 0) return refusal(path, "make the folder");
    return {};
  }

  Status rename(const Path& from, const Path& to) override {
    if (::rename(from.c_str(), to.c_str()) != 0) return refusal(to, "rename a file to this name");
    return {};
  }

  Status remove(const Path& path) override {
    if (::remove(path.c_str()) != 0) return refusal(path, "remove");
    return {};
  }

  Status sync_folder(const Path& folder) override {
    const Descriptor descriptor(folder, O_RDONLY | O_DIRECTORY);
    if (!descriptor.valid() || TEMP_FAILURE_RETRY(fsync(descriptor.get())) != 0) return refusal(folder, "sync");
    return {};
  }

  Result<std::unique_ptr<Lock>> lock(const Path& path) override { return PosixLock::take(path); }
};

}  // namespace

FileSystem& posix_file_system() {
  static PosixFileSystem one;
  return one;
}

}  // namespace ckpt
