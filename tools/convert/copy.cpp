#include "tools/convert/copy.h"

#include <algorithm>

#include "format/foreign/common/export.h"
#include "format/foreign/common/folder.h"
#include "format/run/inventory.h"
#include "format/run/ownership.h"
#include "format/run/run_copy.h"

namespace ckpt {
namespace {

// Of the steps that the source can replace.
Status set_aside_damaged(FileSystem& fs, const Path& to, RunCopy& copy, const Work& work) {
  CKPT_TRY(copy.look());
  std::set<std::uint64_t> damaged;
  for (const StepNames& names : copy.offered()) {
    const StepNames* twin = copy.destination().find(names.step);
    const Result<OpenStep> step = twin != nullptr ? open_step(fs, to, *twin) : fail(Code::MissingStepFile, "");
    Status whole = step ? examine(*step->reader, {}, work).and_then(&Examination::verdict) : Failure(step.error());
    if (!whole && fault_of(whole.error().code) != Fault::rejected) return whole;
    if (!whole) damaged.insert(names.step);
  }
  return copy.set_aside([&](const StepNames& names) { return damaged.contains(names.step); }).map([](bool) {});
}

// A live run may prune a step before its turn. Then it has a newer one.
Result<Copied> copy_run(FileSystem& fs, const Path& from, const Path& to, const Copying& how) {
  constexpr int kMostPasses = 10;
  CKPT_TRY(check_other_place(from, to));
  if (!fs.list(to).value_or(std::vector<std::string>()).empty() && !has_been_opened(fs, to) &&
      !CKPT_TRY(has_a_run(fs, to))) {
    return at(to.native(),
              fail(Code::AlreadyExists, "this has other files, and is no run. Name the run that is to be made."));
  }
  CKPT_TRY(check_same_run(fs, from, fs, to));
  CKPT_TRY(check_flags_are_ours(fs, to));
  if (const std::optional<std::uint64_t> ahead = CKPT_TRY(step_ahead(fs, from, fs, to))) return Copied{.ahead = ahead};
  const std::unique_ptr<StepStore> store = CKPT_TRY(StepStore::open(fs, to));
  CKPT_TRY(store->recover());
  Copied done;
  for (int pass = 0; pass < kMostPasses; ++pass) {
    RunCopy copy(fs, from, *store, how.options.work);
    if (pass == 0 && how.replace) CKPT_TRY(set_aside_damaged(fs, to, copy, how.options.work));
    const RunCopy::Plan plan = CKPT_TRY(copy.plan());
    if (pass == 0) done.were_there = copy.offered().size() - plan.missing.size();
    done.has_set_aside = done.has_set_aside || plan.has_set_aside;
    done.damaged.clear();
    CKPT_TRY(copy.copy_texts());
    bool has_missed_newest = false;
    for (const Marker& step : plan.missing) {
      const Result<std::optional<StepNames>> names = copy.copy_step(step.step);
      if (!names && fault_of(names.error().code) != Fault::rejected) return Failure(names.error());
      if (!names) {
        done.damaged.push_back(names.error());
      } else if (*names) {
        ++done.copied;
        how.on_copied(to / (*names)->files.front(), step.file_bytes);
      } else {
        has_missed_newest = has_missed_newest || step.step == copy.offered().front().step;
      }
    }
    if (!has_missed_newest) return done;
  }
  return at(from.native(), fail(Code::Locked, "the run prunes each step before it is copied. Have it keep more."));
}

Result<bool> has_same_bytes(FileSystem& fs, const Path& one, const Path& other) {
  constexpr std::uint64_t kChunkBytes = 16 << 20;
  if (CKPT_TRY(fs.entry(other)) != Entry::file) return false;
  const std::unique_ptr<File> ours = CKPT_TRY(fs.open(one, Access::read));
  const std::unique_ptr<File> theirs = CKPT_TRY(fs.open(other, Access::read));
  const std::uint64_t size = CKPT_TRY(ours->size());
  if (size != CKPT_TRY(theirs->size())) return false;
  for (std::uint64_t offset = 0; offset < size; offset += kChunkBytes) {
    const std::string chunk = CKPT_TRY(read_string(*ours, offset, std::min(kChunkBytes, size - offset)));
    if (chunk != CKPT_TRY(read_string(*theirs, offset, chunk.size()))) return false;
    CKPT_TRY(Interruptible::poll());
  }
  return true;
}

Status check_may_write(FileSystem& fs, const Path& to, bool is_folder, bool replace) {
  const Entry found = CKPT_TRY(fs.entry(to));
  const bool is_empty = found == Entry::none || (is_folder && fs.list(to) == std::vector<std::string>());
  if (!is_empty && !replace) {
    return at(to.native(), fail(Code::AlreadyExists, "this exists, and is not the same. Add --force to replace it."));
  }
  if (!is_url(to)) CKPT_TRY(make_folders(fs, folder_of(to)));
  return prepare_destination(fs, to);
}

// With --force the copy that is there is verified too, so that a damaged one is replaced.
Result<Copied> copy_own(FileSystem& fs, const Reader& reader, const Path& to, const Copying& how) {
  const Digest root = CKPT_TRY(reader.root());
  if (const Result<std::unique_ptr<Reader>> there = Reader::open(fs, to); there && (*there)->root() == root) {
    if (!how.replace || examine(**there, {}, how.options.work).and_then(&Examination::verdict)) return Copied{0, 1};
  }
  CKPT_TRY(check_may_write(fs, to, false, how.replace));
  PendingFile file = CKPT_TRY(PendingFile::create(fs, to, Access::create_uncached));
  CKPT_TRY(reader.copy_to(file.file(), how.options.work));
  CKPT_TRY(file.commit());
  how.on_copied(to, reader.frame().file_bytes);
  return Copied{1};
}

Result<Copied> copy_foreign(FileSystem& fs, const Source& source, const Path& from, const Path& to, bool is_folder,
                            const Copying& how) {
  const std::vector<std::string> names =
      is_folder ? CKPT_TRY(foreign::list_side_files(fs, from, [](const std::string&) { return false; }))
                : std::vector<std::string>{""};
  const auto within = [](const Path& path, const std::string& name) { return name.empty() ? path : path / name; };
  bool is_there = true;
  for (const std::string& name : names)
    is_there = is_there && CKPT_TRY(has_same_bytes(fs, within(from, name), within(to, name)));
  if (is_there) return Copied{0, 1};
  CKPT_TRY(check_may_write(fs, to, is_folder, how.replace));
  std::vector<Path> checkpoints = CKPT_TRY(foreign_steps(fs, from));
  if (checkpoints.empty()) checkpoints = {from};
  for (const Path& one : checkpoints) CKPT_TRY(open_verified(fs, one, how.options));
  foreign::Store store(fs);
  foreign::Export out(fs, source);
  for (const std::string& name : names) {
    const foreign::Window whole = CKPT_TRY(store.add_file(within(from, name)));
    foreign::OutFile file{name};
    file.append(dense_view(store.add_blob(whole, "its data"), DType::u8, {whole.bytes}));
    out.add_file(std::move(file));
  }
  CKPT_TRY(is_folder ? out.write_folder(to, how.options.work) : out.write_file(to, how.options.work));
  how.on_copied(to, store.input_bytes());
  return Copied{1};
}

}  // namespace

Result<Copied> copy_checkpoints(FileSystem& fs, const Path& from, Path to, const Copying& how) {
  const bool is_folder = CKPT_TRY(fs.entry(from)) == Entry::folder;
  if (is_folder && CKPT_TRY(has_a_run(fs, from))) return copy_run(fs, from, to, how);
  const std::unique_ptr<Source> source = CKPT_TRY(open_source(fs, from, how.options));
  if (!to.has_filename() || (!is_folder && CKPT_TRY(fs.entry(to)) == Entry::folder)) {
    to /= (is_folder ? canonical_path(from) : from).filename();
  }
  if (is_folder) return copy_foreign(fs, *source, from, to, true, how);
  if (const auto reader = Reader::open(fs, source->path())) return copy_own(fs, **reader, to, how);
  return copy_foreign(fs, *source, from, to, false, how);
}

}  // namespace ckpt
