#include "format/run/ownership.h"

#include <algorithm>
#include <nlohmann/json.hpp>

#include "format/base/json_value.h"
#include "format/io/files.h"
#include "format/io/temporary.h"
#include "format/run/head.h"

namespace ckpt {
namespace {

// What a file of JSON lines says of its writer, by its first line.
enum class Author {
  nobody,   // there is no such file
  unknown,  // it is empty, or what a power cut leaves of one of our lines
  us,
  another,
};

// Our lines start with `opening` and have all of `keys`.
Result<Author> author_of(FileSystem& fs, const Path& path, std::string_view opening,
                         std::initializer_list<const char*> keys) {
  constexpr std::size_t kMostReadBytes = 1 << 16;
  if (CKPT_TRY(fs.entry(path)) == Entry::none) return Author::nobody;
  const std::unique_ptr<File> file = CKPT_TRY(fs.open(path, Access::read));
  std::string line = CKPT_TRY(read_start(*file, kMostReadBytes));
  if (line.starts_with("\xef\xbb\xbf")) line.erase(0, 3);
  line.resize(std::min(line.size(), line.find('\0')));
  if (opening.starts_with(line)) return Author::unknown;
  if (!line.starts_with(opening) || line[opening.size()] == ' ') return Author::another;
  const std::size_t end = line.find('\n');
  // A line that was written over a torn one may be a mixture of the two.
  if (!check_python_json(line.substr(0, end))) return Author::unknown;
  const nlohmann::json object = nlohmann::json::parse(line.substr(0, end), nullptr, false);
  return std::ranges::all_of(keys, [&](const char* key) { return object.contains(key); }) ? Author::us
                                                                                          : Author::another;
}

Result<Author> author_of_events(FileSystem& fs, const Path& folder) {
  return author_of(fs, folder / kEventsName, R"({"event":)", {"step", "message"});
}

// A writer makes events.jsonl before it writes a line of the log, a flag or a step.
Result<bool> has_had_a_writer(FileSystem& fs, const Path& folder, Author events) {
  return events == Author::unknown || events == Author::us || !CKPT_TRY(list_run(fs, folder)).steps.empty();
}

Failure not_ours(const Path& path) {
  return at(path.native(),
            fail(Code::AlreadyExists,
                 "a run needs this name for a file of its own, and no run has written this one. Move it away, or "
                 "give the run another folder."));
}

}  // namespace

Status check_logs_are_ours(FileSystem& fs, const Path& folder) {
  if (is_url(folder)) return {};
  const Author events = CKPT_TRY(author_of_events(fs, folder));
  if (events == Author::another) return not_ours(folder / kEventsName);
  if (events == Author::us) return {};
  const Author log = CKPT_TRY(author_of(fs, folder / kLogName, R"({"step":)", {}));
  if (log == Author::nobody) return {};
  // After a power cut, the log's name may be there without the other's. It is empty then.
  const bool empty = CKPT_TRY(fs.open(folder / kLogName, Access::read).and_then(&File::size)) == 0;
  if (empty || (log != Author::another && CKPT_TRY(has_had_a_writer(fs, folder, events)))) return {};
  return not_ours(folder / kLogName);
}

Status check_flags_are_ours(FileSystem& fs, const Path& folder) {
  if (is_url(folder) || CKPT_TRY(fs.entry(folder / kFlagsName)) == Entry::none) return {};
  const Author events = CKPT_TRY(author_of_events(fs, folder));
  if (CKPT_TRY(has_had_a_writer(fs, folder, events))) return {};
  return not_ours(folder / kFlagsName);
}

Status prepare_destination(FileSystem& fs, const Path& path) {
  if (is_url(path)) {
    const std::string name = path.filename();
    if (!(is_run_file(name) || is_object_name(name)) || !CKPT_TRY(read_run_head(fs, folder_of(path)))) return {};
    return at(path.native(), fail(Code::Locked, "this name belongs to the run that is here. Choose another."));
  }
  if (CKPT_TRY(fs.entry(path)) == Entry::file) {
    const Result<std::unique_ptr<File>> file = fs.open(path, Access::read);
    if (!file && file.error().code == Code::IoError) return Failure(file.error());
  }
  const Path lock_path = folder_of(path) / kLockName;
  if (is_run_file(path.filename().native()) && CKPT_TRY(fs.entry(lock_path)) == Entry::file) {
    if (const auto lock = fs.lock(lock_path); !lock && lock.error().code == Code::Locked) {
      return at(path.native(),
                fail(Code::Locked, "this name belongs to a run that is being written: {} Choose another.",
                     lock.error().message));
    }
  }
  remove_abandoned(fs, path);
  return {};
}

}  // namespace ckpt
