#include "verify/save.h"

#include <algorithm>

#include "format/file/buffers.h"
#include "format/open.h"
#include "format/run/commit.h"
#include "format/run/ownership.h"
#include "verify/health.h"

namespace ckpt {
namespace {

// One that cannot be read, or is of a kind that is not implemented, may well be healthy.
bool is_known_to_be_bad(const Error& error) {
  return error.code == Code::NotFound || (fault_of(error.code) == Fault::rejected && error.code != Code::Unsupported);
}

// A plain dict does not tell weights from buffers. If its NaN may be by design, it is worth keeping from more of it.
Result<bool> is_worth_keeping(const Source& old, const Shard& shard, const Error& first, const Work& work) {
  const Examination found = CKPT_TRY(examine(old, check_health, work));
  if (!found.damage.empty()) return !is_known_to_be_bad(found.damage.front());
  if (found.unhealthy.empty()) return true;
  const auto may_be_by_design = [&](const Error& error) {
    return old.catalog().plan()[old.catalog().find(error.name).value()].maybe_buffer;
  };
  if (!std::ranges::all_of(found.unhealthy, may_be_by_design)) return false;
  Examination now{.unhealthy = {first}};
  if (shard.whole() != nullptr) now = CKPT_TRY(examine(*shard.whole(), check_health, work));
  return first_spoiled(now.unhealthy, old, check_health).has_value();
}

Status spare_healthy_file(FileSystem& fs, const Path& path, const Shard& shard, Written& written, bool allow_unhealthy,
                          const Work& work) {
  if (!written.unhealthy && written.buffer_warnings.empty()) return {};
  const Result<std::unique_ptr<Source>> old = open_source(fs, path, {.check = check_health, .work = work});
  if (old && !written.unhealthy) {
    written.unhealthy = first_spoiled(written.buffer_warnings, **old, check_health);
    std::erase_if(written.buffer_warnings, [&](const Error& warning) { return (*old)->catalog().find(warning.name); });
  }
  if (!written.unhealthy || allow_unhealthy) return {};
  if (old ? !CKPT_TRY(is_worth_keeping(**old, shard, *written.unhealthy, work)) : is_known_to_be_bad(old.error()))
    return {};
  Error refusal = *written.unhealthy;
  refusal.message += " The healthy file of this name is not replaced. Save under another name, or set allow_unhealthy.";
  return Failure(std::move(refusal));
}

// Another thread may change the working directory meanwhile.
Result<std::shared_ptr<FileSystem>> pin_destination(FileSystem& fs, const Path& path, const Ranks& ranks) {
  if (!ranks.leads()) return fs.pin(folder_of(path));
  if (!path.has_filename() || CKPT_TRY(fs.entry(path)) == Entry::folder) {
    return at(path.native(), fail(Code::AlreadyExists, "this is a folder, and a checkpoint is a file. Name the file."));
  }
  std::shared_ptr<FileSystem> pinned = CKPT_TRY(fs.pin(folder_of(path)));
  CKPT_TRY(prepare_destination(*pinned, path));
  return pinned;
}

}  // namespace

Result<std::optional<Error>> save_checkpoint(FileSystem& fs, const Path& path, const Shard& shard, bool allow_unhealthy,
                                             const Work& work, Ranks& ranks) {
  const std::shared_ptr<FileSystem> pinned = CKPT_TRY(agree(ranks, pin_destination(fs, path, ranks)));
  const auto twice_more = [](const Error& error, int attempt) { return error.code == Code::IoError && attempt < 3; };
  const auto approve = [&](Written& done) {
    return spare_healthy_file(*pinned, path, shard, done, allow_unhealthy, work);
  };
  Written written = CKPT_TRY(write_checkpoint(*pinned, path, shard, check_health, work, twice_more, approve, ranks));
  if (!written.unhealthy) written.unhealthy = first_in_a_buffer(shard.catalog(), written.buffer_warnings);
  if (written.unhealthy) written.unhealthy->path = path;
  return as_the_leader_found(ranks, written.unhealthy);
}

}  // namespace ckpt
