#include "format/run/run_copy.h"

#include <algorithm>
#include <limits>

#include "format/run/head.h"
#include "format/run/line_log.h"
#include "format/run/survey.h"

namespace ckpt {
namespace {

constexpr std::uint64_t kNoRollback = std::numeric_limits<std::uint64_t>::max();

Result<Listing> list_if_there(FileSystem& fs, const Path& folder) {
  Result<Listing> listing = list_run(fs, folder);
  return !listing && listing.error().code == Code::NotFound ? Listing() : std::move(listing);
}

// It has the time of day in microseconds, and every copy has it too.
Result<std::string> first_event(FileSystem& fs, const Path& folder) {
  const std::unique_ptr<File> file = CKPT_TRY(open_text(fs, folder / kEventsName));
  const std::string start = file ? CKPT_TRY(read_start(*file, 1 << 16)) : "";
  return start.substr(0, start.find('\n') + 1);
}

// The earliest step to which one of `rollbacks` goes back that is not `known`.
std::uint64_t earliest_unknown(const std::vector<Rollback>& rollbacks, const std::vector<Rollback>& known) {
  std::uint64_t step = kNoRollback;
  for (const Rollback& one : rollbacks) step = std::ranges::count(known, one) == 0 ? std::min(step, one.step) : step;
  return step;
}

// Where the last whole line ends up to which the two are the same.
Result<std::uint64_t> common_lines_end(File& one, File& other, std::uint64_t end) {
  constexpr std::uint64_t kChunkBytes = 1 << 20;
  end = std::min(end, CKPT_TRY(other.size()));
  std::uint64_t common = 0;
  for (std::uint64_t offset = 0; offset < end; offset += kChunkBytes) {
    const std::string ours = CKPT_TRY(read_string(one, offset, std::min(kChunkBytes, end - offset)));
    const std::string theirs = CKPT_TRY(read_string(other, offset, ours.size()));
    const std::string_view same(ours.begin(), std::ranges::mismatch(ours, theirs).in1);
    if (const std::size_t last = same.rfind('\n'); last != same.npos) common = offset + last + 1;
    if (same.size() < ours.size()) break;
  }
  return common;
}

}  // namespace

Status check_same_run(FileSystem& from_fs, const Path& from, FileSystem& to_fs, const Path& to) {
  if (canonical_path(from) == canonical_path(to)) {
    return at(to.native(), fail(Code::BadUsage, "this is the run itself. A copy needs another place."));
  }
  const Listing ours = CKPT_TRY(list_if_there(from_fs, from));
  const Listing theirs = CKPT_TRY(list_if_there(to_fs, to));
  if (ours.steps.empty() || theirs.steps.empty()) return {};
  const std::string first = CKPT_TRY(first_event(from_fs, from));
  const std::string other = CKPT_TRY(first_event(to_fs, to));
  if (first == other || first.empty() || other.empty()) return {};
  for (const StepNames& names : ours.steps) {
    const StepNames* twin = theirs.find(names.step);
    if (twin == nullptr || twin->markers.empty() || names.markers.empty()) continue;
    const Result<Marker> marker = read_marker(from_fs, from, names);
    if (marker && read_marker(to_fs, to, *twin).value_or(Marker()).root == marker->root) return {};
  }
  return at(to.native(),
            fail(Code::AlreadyExists, "this is another run than {}. Give each run a place of its own.", from.native()));
}

// A rollback is put on record after its steps are hidden, so the record is read first.
Result<std::optional<std::uint64_t>> RunCopy::look() {
  const std::vector<Rollback> theirs = CKPT_TRY(read_rollbacks(fs_, from_));
  const Listing source = CKPT_TRY(list_if_there(fs_, from_));
  destination_ = CKPT_TRY(list_run(to_.files(), to_.path()));
  if (const std::optional<Intent> intent = destination_.intent) CKPT_TRY(to_.roll_back(destination_, intent->step));
  std::vector<Rollback> ours = CKPT_TRY(read_rollbacks(to_.files(), to_.path()));

  const std::uint64_t last_valid = earliest_unknown(ours, theirs);
  offered_.clear();
  voided_after_.reset();
  for (auto names = source.steps.rbegin(); names != source.steps.rend(); ++names) {
    if (names->markers.empty() || source.rolled_back(names->step)) continue;
    names->step <= last_valid ? offered_.push_back(*names) : static_cast<void>(voided_after_ = last_valid);
  }
  const std::uint64_t back_to = earliest_unknown(theirs, ours);
  if (back_to == kNoRollback) return std::nullopt;
  std::vector<StepNames>& steps = destination_.steps;
  const std::span later(std::ranges::upper_bound(steps, back_to, {}, &StepNames::step), steps.end());
  CKPT_TRY(to_.set_aside(later));
  if (!later.empty()) CKPT_TRY(to_.files().sync_folder(to_.path()));
  steps.resize(steps.size() - later.size());
  alike_.clear();
  text_ends_.clear();
  for (const Rollback& one : theirs) {
    if (std::ranges::count(ours, one) == 0) ours.push_back(one);
  }
  CKPT_TRY(to_.put_text(kRollbacksName, encode_rollbacks(ours)));
  return later.empty() ? std::nullopt : std::optional(back_to);
}

// A step that cannot be read in the source is left to copy_step, which says why.
Result<bool> RunCopy::has_already(const StepNames& names) {
  const StepNames* twin = destination_.find(names.step);
  if (twin == nullptr || twin->markers.empty()) return false;
  if (alike_.contains(names.step)) return true;
  const Result<Marker> marker = read_marker(fs_, from_, names);
  const Result<OpenStep> there = open_step(to_.files(), to_.path(), *twin);
  if (!there && fault_of(there.error().code) == Fault::system) return Failure(there.error());
  if (!there || (marker && there->marker->root != marker->root)) return false;
  alike_.insert(names.step);
  return true;
}

Result<RunCopy::Plan> RunCopy::plan() {
  Plan plan{.has_set_aside = CKPT_TRY(look()).has_value()};
  if (voided_after_) {
    return at(to_.path().native(),
              fail(Code::StepNotNewer,
                   "this was rolled back to step {}, and {} was not, so the later steps of that do not count here. A "
                   "copy the other way, or a resume with the mirror, rolls it back too.",
                   *voided_after_, from_.native()));
  }
  if (offered_.empty()) return plan;
  std::vector<StepNames> unhealthy;
  for (const StepNames& names : destination_.steps) {
    if (names.step <= offered_.front().step) continue;
    const Result<Marker> marker =
        names.markers.empty() ? fail(Code::NotFound, "") : read_marker(to_.files(), to_.path(), names);
    marker && !marker->healthy ? unhealthy.push_back(names) : static_cast<void>(plan.ahead = names.step);
  }
  if (!plan.ahead && !unhealthy.empty()) {
    CKPT_TRY(to_.set_aside(unhealthy));
    destination_.steps.resize(destination_.steps.size() - unhealthy.size());
    plan.has_set_aside = true;
  }
  for (const StepNames& names : offered_) {
    if (plan.ahead ? destination_.find(names.step) != nullptr : CKPT_TRY(has_already(names))) continue;
    plan.missing.push_back(read_marker(fs_, from_, names).value_or(Marker{.step = names.step, .healthy = true}));
  }
  return plan;
}

Status RunCopy::copy_log(const char* name) {
  const std::unique_ptr<File> source = CKPT_TRY(open_text(fs_, from_ / name));
  if (!source) return {};
  const std::uint64_t end = CKPT_TRY(whole_lines_end(*source));
  std::uint64_t kept = 0;
  std::uint64_t there = 0;
  if (text_ends_.contains(name) && text_ends_[name] <= end) {
    kept = there = text_ends_[name];
  } else if (const std::unique_ptr<File> old = CKPT_TRY(open_text(to_.files(), to_.path() / name))) {
    kept = CKPT_TRY(common_lines_end(*source, *old, end));
    there = CKPT_TRY(old->size());
  }
  if (kept < std::max(end, there)) CKPT_TRY(to_.splice_text(name, kept, *source, end));
  text_ends_[name] = end;
  return {};
}

Status RunCopy::copy_texts() {
  CKPT_TRY(copy_log(kEventsName));
  CKPT_TRY(copy_log(kLogName));
  const std::optional<std::string> flags = CKPT_TRY(read_text(fs_, from_ / kFlagsName));
  if (!flags || flags == CKPT_TRY(read_text(to_.files(), to_.path() / kFlagsName))) return {};
  return to_.put_text(kFlagsName, *flags);
}

Result<StepNames> RunCopy::transfer(const StepNames& names) {
  const Result<std::unique_ptr<Lock>> held = hold_step(fs_, from_, names);
  const OpenStep step = CKPT_TRY(open_step(fs_, from_, names));
  Marker marker = step.marker.value();
  marker.file = CKPT_TRY(to_.begin_step(names.step, {}));
  marker.time.reset();
  PendingFile file = CKPT_TRY(PendingFile::create(to_.files(), to_.path() / marker.file, Access::create_uncached));
  CKPT_TRY(step.reader->copy_to(file.file(), work_));
  if (const StepNames* old = destination_.find(names.step)) {
    // A kill may have come between this very file and its marker.
    const Result<OpenStep> there = open_step(to_.files(), to_.path(), *old);
    const bool is_ours =
        there && !there->marker && old->files == std::vector{marker.file} && there->reader->root() == marker.root;
    if (!is_ours) CKPT_TRY(to_.set_aside({old, 1}).and_then([&] { return to_.files().sync_folder(to_.path()); }));
  }
  CKPT_TRY(file.commit());
  return to_.commit(marker, {});
}

Result<std::optional<StepNames>> RunCopy::copy_step(std::uint64_t step) {
  const StepNames& names = *std::ranges::find(offered_, step, &StepNames::step);
  Result<StepNames> copied = transfer(names);
  if (copied) {
    alike_.insert(step);
    return std::move(*copied);
  }
  if (copied.error().code != Code::Cancelled) {
    const Result<Listing> now = list_run(fs_, from_);
    if (now && (now->find(step) == nullptr || *now->find(step) != names)) return std::nullopt;
  }
  return Failure(copied.error());
}

}  // namespace ckpt
