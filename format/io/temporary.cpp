#include "format/io/temporary.h"

#include <random>

#include "format/io/files.h"

namespace ckpt {
namespace {

constexpr std::size_t kRandomDigits = 16;
constexpr std::string_view kTemporarySuffix = ".tmp";

std::string stem_for(const Path& destination) {
  constexpr std::size_t kLongestStem = 200;  // names end at 255 bytes
  return destination.filename().string().substr(0, kLongestStem);
}

// A folder cannot be locked, so a file in it is.
Result<std::unique_ptr<Lock>> lock_temporary(FileSystem& fs, const Path& path) {
  return fs.lock(CKPT_TRY(fs.entry(path)) == Entry::folder ? path / ".lock" : path);
}

}  // namespace

std::string random_hex() {
  std::random_device random;
  return fmt::format("{:08x}{:08x}", random(), random());
}

Path temporary_path(const Path& destination) {
  return Path(destination)
      .replace_filename(fmt::format("{}.{}{}", stem_for(destination), random_hex(), kTemporarySuffix));
}

std::optional<std::string_view> destination_of(std::string_view name) {
  if (!name.ends_with(kTemporarySuffix)) return std::nullopt;
  name.remove_suffix(kTemporarySuffix.size());
  const std::size_t dot = name.find_last_not_of("0123456789abcdef");
  if (dot == std::string_view::npos || name[dot] != '.' || name.size() - dot - 1 != kRandomDigits) return std::nullopt;
  return name.substr(0, dot);
}

// Between the making and the locking, another writer may take it for abandoned. Then a new one is made.
Result<Temporary> make_temporary(FileSystem& fs, const Path& destination,
                                 const std::function<Status(const Path&)>& make) {
  constexpr int kMostTries = 100;
  for (int tries = 0; tries < kMostTries; ++tries) {
    Path path = temporary_path(destination);
    if (Status made = make(path); !made) {
      made.error().path = destination;
      return Failure(std::move(made.error()));
    }
    fs.copy_permissions(destination, path);
    Result<std::unique_ptr<Lock>> lock = lock_temporary(fs, path);
    if (!lock && lock.error().code == Code::Locked) continue;
    if (fs.entry(path) != Entry::none) return Temporary{std::move(path), lock ? std::move(*lock) : nullptr};
  }
  return at(destination.native(), fail(Code::IoError, "something removes each new temporary file beside this."));
}

void remove_abandoned(FileSystem& fs, const Path& destination) {
  const std::string stem = stem_for(destination);
  for (const std::string& name : fs.list(folder_of(destination)).value_or(std::vector<std::string>())) {
    if (destination_of(name) != stem) continue;
    const Path path = Path(destination).replace_filename(name);
    Result<std::unique_ptr<Lock>> lock = lock_temporary(fs, path);
    if (!lock || remove_tree(fs, path)) continue;
    lock->reset();  // NFS keeps a folder for as long as a file that was in it is open
    std::ignore = fs.remove(path);
  }
}

}  // namespace ckpt
