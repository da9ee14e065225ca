#include <dirent.h>
#include <fcntl.h>
#include <pthread.h>
#include <sys/stat.h>
#include <unistd.h>

#include <atomic>
#include <cerrno>
#include <cstdio>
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
  Descriptor(int folder, const Path& path, int flags)
      : number_(
            static_cast<int>(TEMP_FAILURE_RETRY(openat(folder, path.c_str(), flags | O_CLOEXEC | O_NONBLOCK, 0666)))) {}
  Descriptor() = default;
  Descriptor(Descriptor&& other) noexcept : number_(std::exchange(other.number_, -1)) {}
  ~Descriptor() { close(); }

  [[nodiscard]] int get() const { return number_; }
  [[nodiscard]] bool valid() const { return number_ >= 0; }
  int release() { return std::exchange(number_, -1); }
  bool close() { return !valid() || ::close(std::exchange(number_, -1)) == 0; }

 private:
  int number_ = -1;
};

class PosixFile final : public File {
 public:
  // Some file systems refuse direct I/O when it is opened, others when it is first used.
  PosixFile(Path path, Descriptor descriptor, Descriptor direct, bool uncached)
      : path_(std::move(path)),
        descriptor_(std::move(descriptor)),
        direct_(std::move(direct)),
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
    const bool grows = bytes > CKPT_TRY(size());
    if (grows && TEMP_FAILURE_RETRY(fallocate(descriptor_.get(), 0, 0, length)) != 0 &&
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

// The lock of an open file description. It works over NFS, excludes its own process too, and outlasts the closing of
// any other descriptor. A fork would share it, and a data loader that outlived its trainer would keep the folder
// locked; so a child closes these descriptors at once.
class PosixLock final : public Lock {
 public:
  // The range lies past the end of any file, since SMB lets nobody else write to what is locked. The system does not
  // tell who holds such a lock, so its length is the holder's process ID.
  static Result<std::unique_ptr<Lock>> take(int folder, const Path& name, const Path& path, bool shared) {
    Held& held = all_held();
    const std::lock_guard guard(held.mutex);
    Descriptor descriptor(folder, name, shared ? O_RDONLY : O_RDWR | O_CREAT);
    if (!descriptor.valid()) return refusal(path, "open");
    struct flock range = {.l_type = F_WRLCK, .l_start = kStart, .l_len = getpid()};
    if (shared) range.l_type = F_RDLCK;
    if (fcntl(descriptor.get(), F_OFD_SETLK, &range) != 0) {
      if (errno != EAGAIN && errno != EACCES) return refusal(path, "lock");
      const bool known =
          fcntl(descriptor.get(), F_OFD_GETLK, &range) == 0 && range.l_type != F_UNLCK && range.l_len > 0;
      const std::string holder = !known                    ? "another process"
                                 : range.l_len == getpid() ? "this process already"
                                                           : say("process {}", range.l_len);
      return at(path.native(), fail(Code::Locked, "{} holds the lock.", holder));
    }
    auto lock = std::make_unique<PosixLock>(std::move(descriptor));
    held.locks.insert(lock.get());
    return lock;
  }

  static bool is_held(int folder, const Path& name) {
    const Descriptor descriptor(folder, name, O_RDONLY);
    struct flock range = {.l_type = F_WRLCK, .l_start = kStart, .l_len = 1};
    return descriptor.valid() && fcntl(descriptor.get(), F_OFD_GETLK, &range) == 0 && range.l_type != F_UNLCK;
  }

  explicit PosixLock(Descriptor descriptor) : descriptor_(std::move(descriptor)) {}

  // Closing is not enough while a new child has yet to close its copy.
  ~PosixLock() override {
    const std::lock_guard guard(all_held().mutex);
    struct flock whole = {.l_type = F_UNLCK};
    if (descriptor_.valid()) fcntl(descriptor_.get(), F_OFD_SETLK, &whole);
    descriptor_.close();
    all_held().locks.erase(this);
  }

 private:
  static constexpr off_t kStart = off_t{1} << 62;

  struct Held {
    std::mutex mutex;
    std::set<PosixLock*> locks;
  };

  // Never destroyed, since a lock may belong to a static object or to a thread that outlasts main().
  static Held& all_held() {
    static Held* const held = [] {
      pthread_atfork([] { all_held().mutex.lock(); }, [] { all_held().mutex.unlock(); }, close_all_in_child);
      return new Held;
    }();
    return *held;
  }

  static void close_all_in_child() {
    for (PosixLock* lock : all_held().locks) lock->descriptor_.close();
    all_held().mutex.unlock();
  }

  Descriptor descriptor_;
};

class PosixFileSystem final : public FileSystem {
 public:
  PosixFileSystem() = default;
  PosixFileSystem(Path folder, Descriptor descriptor) : folder_(std::move(folder)), pinned_(std::move(descriptor)) {}

  Result<std::unique_ptr<File>> open(const Path& path, Access access) override {
    const int flags = access == Access::read            ? O_RDONLY
                      : access == Access::update        ? O_RDWR | O_CREAT
                      : access == Access::join_uncached ? O_WRONLY
                                                        : O_RDWR | O_CREAT | O_EXCL;
    Descriptor descriptor(base(), within(path), flags);
    struct stat status {};
    if (!descriptor.valid() || fstat(descriptor.get(), &status) != 0) {
      return refusal(path, (flags & O_CREAT) == 0 ? "open" : "create");
    }
    if (!S_ISREG(status.st_mode)) {
      return at(path.native(), fail(Code::IoError, "this is a {}; a regular file is needed.",
                                    S_ISDIR(status.st_mode) ? "folder" : "pipe or a device"));
    }
    if (access == Access::read) posix_fadvise(descriptor.get(), 0, 0, POSIX_FADV_SEQUENTIAL);  // only advice
    const bool uncached = access == Access::create_uncached || access == Access::join_uncached;
    Descriptor direct = uncached ? Descriptor(base(), within(path), O_WRONLY | O_DIRECT) : Descriptor();
    return std::make_unique<PosixFile>(path, std::move(descriptor), std::move(direct), uncached);
  }

  // The owner may always go on writing it.
  void copy_permissions(const Path& from, const Path& to) override {
    struct stat old {};
    struct stat made {};
    if (fstatat(base(), within(from).c_str(), &old, 0) != 0 || fstatat(base(), within(to).c_str(), &made, 0) != 0)
      return;
    if ((old.st_mode & S_IFMT) != (made.st_mode & S_IFMT)) return;
    fchmodat(base(), within(to).c_str(), (old.st_mode & (S_ISDIR(old.st_mode) ? 07777 : 0777)) | S_IRUSR | S_IWUSR, 0);
  }

  Result<Entry> entry(const Path& path) override {
    struct stat status {};
    if (fstatat(base(), within(path).c_str(), &status, 0) == 0) {
      return S_ISDIR(status.st_mode) ? Entry::folder : Entry::file;
    }
    if (code_of(errno) == Code::NotFound) return Entry::none;
    return refusal(path, "look it up");
  }

  Result<std::vector<std::string>> list(const Path& folder) override {
    Descriptor descriptor(base(), within(folder), O_RDONLY | O_DIRECTORY);
    const std::unique_ptr<DIR, int (*)(DIR*)> stream(descriptor.valid() ? fdopendir(descriptor.get()) : nullptr,
                                                     closedir);
    if (!stream) return refusal(folder, "list");
    descriptor.release();
    std::vector<std::string> names;
    while (true) {
      errno = 0;
      const dirent* next = readdir(stream.get());
      if (next == nullptr) break;
      if (const std::string_view name = next->d_name; name != "." && name != "..") names.emplace_back(name);
    }
    if (errno != 0) return refusal(folder, "list");
    return names;
  }

  Status make_folder(const Path& path) override {
    if (mkdirat(base(), within(path).c_str(), 0777) != 0) return refusal(path, "make the folder");
    return {};
  }

  Status rename(const Path& from, const Path& to) override {
    if (renameat(base(), within(from).c_str(), base(), within(to).c_str()) == 0) return {};
    return refusal(to, "rename a file to this name");
  }

  Status exchange(const Path& one, const Path& other) override {
    if (renameat2(base(), within(one).c_str(), base(), within(other).c_str(), RENAME_EXCHANGE) == 0) return {};
    if (errno != EINVAL && errno != ENOSYS && errno != EOPNOTSUPP) return refusal(other, "replace");
    return at(other.native(), fail(Code::Unsupported, "this file system cannot swap two names."));
  }

  Status remove(const Path& path) override {
    const Path name = within(path);
    if (unlinkat(base(), name.c_str(), 0) == 0) return {};
    if (errno == EISDIR && unlinkat(base(), name.c_str(), AT_REMOVEDIR) == 0) return {};
    return refusal(path, "remove");
  }

  Status sync_folder(const Path& folder) override {
    const Descriptor descriptor(base(), within(folder), O_RDONLY | O_DIRECTORY);
    if (!descriptor.valid() || TEMP_FAILURE_RETRY(fsync(descriptor.get())) != 0) return refusal(folder, "sync");
    return {};
  }

  Result<std::unique_ptr<Lock>> lock(const Path& path) override {
    return PosixLock::take(base(), within(path), path, false);
  }

  Result<std::unique_ptr<Lock>> lock_shared(const Path& path) override {
    return PosixLock::take(base(), within(path), path, true);
  }

  bool is_locked(const Path& path) override { return PosixLock::is_held(base(), within(path)); }

  bool is_link(const Path& path) override {
    struct stat status {};
    return fstatat(base(), within(path).c_str(), &status, AT_SYMLINK_NOFOLLOW) == 0 && S_ISLNK(status.st_mode);
  }

  std::optional<double> modified(const Path& path) override {
    struct stat status {};
    if (fstatat(base(), within(path).c_str(), &status, 0) != 0) return std::nullopt;
    return static_cast<double>(status.st_mtim.tv_sec) + 1e-9 * static_cast<double>(status.st_mtim.tv_nsec);
  }

  Result<std::shared_ptr<FileSystem>> pin(const Path& folder) override {
    Descriptor descriptor(base(), within(folder), O_PATH | O_DIRECTORY);
    if (!descriptor.valid()) return refusal(folder, "open");
    return std::make_shared<PosixFileSystem>(folder, std::move(descriptor));
  }

 private:
  [[nodiscard]] int base() const { return pinned_.valid() ? pinned_.get() : AT_FDCWD; }
  [[nodiscard]] Path within(const Path& path) const {
    return pinned_.valid() ? path.lexically_relative(folder_) : path;
  }

  Path folder_;
  Descriptor pinned_;
};

}  // namespace

FileSystem& posix_file_system() {
  static PosixFileSystem one;
  return one;
}

}  // namespace ckpt
