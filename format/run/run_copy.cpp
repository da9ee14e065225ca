#include "format/run/run_copy.h"

#include <algorithm>
#include <limits>

#include "format/base/json_value.h"
#include "format/run/head.h"
#include "format/run/line_log.h"
#include "format/run/survey.h"

namespace ckpt {
namespace {

constexpr std::uint64_t kNoRollback = std::numeric_limits<std::uint64_t>::max();

struct History {
  std::vector<Rollback> rollbacks;
  Listing listing;

  [[nodiscard]] bool empty() const { return rollbacks.empty() && listing.steps.empty(); }
};

// A rollback is put on record after its intent has hidden its steps, so the record is read first.
Result<History> history_of(FileSystem& fs, const Path& folder) {
  std::vector<Rollback> rollbacks = CKPT_TRY(read_rollbacks(fs, folder));
  Result<Listing> listing = list_run(fs, folder);
  if (!listing && listing.error().code != Code::NotFound) return Failure(listing.error());
  History history{std::move(rollbacks), std::move(listing).value_or(Listing())};
  const std::optional<Intent>& intent = history.listing.intent;
  if (intent && std::ranges::count(history.rollbacks, intent->id, &Rollback::id) == 0) {
    history.rollbacks.push_back({intent->step, intent->id});
  }
  std::erase_if(history.listing.steps, [&](const StepNames& names) { return history.listing.rolled_back(names.step); });
  return history;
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

Status check_other_place(const Path& from, const Path& to) {
  if (canonical_path(from) != canonical_path(to)) return {};
  return at(to.native(), fail(Code::BadUsage, "this is the run itself. A copy needs another place."));
}

Status check_same_run(FileSystem& from_fs, const Path& from, FileSystem& to_fs, const Path& to) {
  const History ours = CKPT_TRY(history_of(from_fs, from));
  const History theirs = CKPT_TRY(history_of(to_fs, to));
  if (ours.empty() || theirs.empty()) return {};
  const std::string first = CKPT_TRY(first_event(from_fs, from));
  const std::string other = CKPT_TRY(first_event(to_fs, to));
  if (first == other || first.empty() || other.empty()) return {};
  for (const StepNames& names : ours.listing.steps) {
    const StepNames* twin = theirs.listing.find(names.step);
    if (twin == nullptr || twin->markers.empty() || names.markers.empty()) continue;
    const Result<Marker> marker = read_marker(from_fs, from, names);
    if (marker && read_marker(to_fs, to, *twin).value_or(Marker()).root == marker->root) return {};
  }
  return at(to.native(),
            fail(Code::AlreadyExists, "this is another run than {}. Give each run a place of its own.", from.native()));
}

Result<std::optional<std::uint64_t>> step_ahead(FileSystem& from_fs, const Path& from, FileSystem& to_fs,
                                                const Path& to, const std::set<std::uint64_t>& damaged) {
  const History source = CKPT_TRY(history_of(from_fs, from));
  const History there = CKPT_TRY(history_of(to_fs, to));
  std::optional<std::uint64_t> newest;
  for (const StepNames& names : source.listing.steps) newest = names.markers.empty() ? newest : names.step;
  const std::uint64_t last_valid = earliest_unknown(source.rollbacks, there.rollbacks);
  for (auto names = there.listing.steps.rbegin(); names != there.listing.steps.rend() && names->step > newest;
       ++names) {
    if (names->step > last_valid || damaged.contains(names->step)) continue;
    if (names->markers.empty() || read_marker(to_fs, to, *names).value_or(Marker{.healthy = true}).healthy)
      return names->step;
  }
  return std::nullopt;
}

Result<bool> RunCopy::set_aside(const std::function<bool(const StepNames&)>& leaves) {
  std::vector<StepNames> staying, leaving;
  for (const StepNames& names : destination_.steps) (leaves(names) ? leaving : staying).push_back(names);
  if (leaving.empty()) return false;
  CKPT_TRY(to_.set_aside(leaving));
  CKPT_TRY(to_.files().sync_folder(to_.path()));
  destination_.steps = std::move(staying);
  return true;
}

Result<std::optional<std::uint64_t>> RunCopy::look() {
  const History history = CKPT_TRY(history_of(fs_, from_));
  const std::vector<Rollback>& theirs = history.rollbacks;
  const Listing& source = history.listing;
  destination_ = CKPT_TRY(list_run(to_.files(), to_.path()));
  if (const std::optional<Intent> intent = destination_.intent) CKPT_TRY(to_.roll_back(destination_, intent->step));
  std::vector<Rollback> ours = CKPT_TRY(read_rollbacks(to_.files(), to_.path()));

  const std::uint64_t last_valid = earliest_unknown(ours, theirs);
  offered_.clear();
  voided_after_.reset();
  for (auto names = source.steps.rbegin(); names != source.steps.rend(); ++names) {
    if (names->markers.empty()) continue;
    names->step <= last_valid ? offered_.push_back(*names) : static_cast<void>(voided_after_ = last_valid);
  }
  const std::uint64_t back_to = earliest_unknown(theirs, ours);
  if (back_to == kNoRollback) return std::nullopt;
  const bool had_later = CKPT_TRY(set_aside([&](const StepNames& names) { return names.step > back_to; }));
  alike_.clear();
  text_ends_.clear();
  for (const Rollback& one : theirs) {
    if (std::ranges::count(ours, one) == 0) ours.push_back(one);
  }
  CKPT_TRY(to_.put_text(kRollbacksName, encode_rollbacks(ours)));
  return had_later ? std::optional(back_to) : std::nullopt;
}

// A step that cannot be read in the source is left to copy_step, which says why.
Result<bool> RunCopy::has_already(const StepNames& names) {
  const StepNames* twin = destination_.find(names.step);
  if (twin == nullptr || twin->markers.empty()) return false;
  if (alike_.contains(names.step)) return true;
  const Result<Marker> marker = read_marker(fs_, from_, names);
  // Of a long run in a bucket, to open each step would hold the new ones up.
  if (twin->listed && marker && twin != &destination_.steps.back()) return twin->listed->root == marker->root;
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
  const auto is_later = [&](const StepNames& names) { return !offered_.empty() && names.step > offered_.front().step; };
  plan.has_set_aside = CKPT_TRY(set_aside(is_later)) || plan.has_set_aside;
  for (const StepNames& names : offered_) {
    if (CKPT_TRY(has_already(names))) continue;
    plan.missing.push_back(read_marker(fs_, from_, names).value_or(Marker{.step = names.step, .healthy = true}));
  }
  return plan;
}

// Where the source has branched off shows in its events that the destination lacks, or else in a step that differs.
Status RunCopy::set_aside_other_branch() {
  std::uint64_t last_common = kNoRollback;
  const std::unique_ptr<File> events = CKPT_TRY(open_text(fs_, from_ / kEventsName));
  if (const std::unique_ptr<File> known = CKPT_TRY(open_text(to_.files(), to_.path() / kEventsName)); known && events) {
    const std::uint64_t size = CKPT_TRY(events->size());
    const std::uint64_t common = CKPT_TRY(common_lines_end(*events, *known, size));
    CKPT_TRY(for_each_line(*events, [&](const std::string& line, std::uint64_t after) {
      const Value event = after > common ? parse_json(line, kEventsName).value_or(Value()) : Value();
      if (event["event"] == "resumed") last_common = std::min(last_common, event["step"].count().value_or(last_common));
      return true;
    }));
  }
  std::set<std::uint64_t> shared;
  for (const StepNames& names : offered_) {
    const StepNames* twin = destination_.find(names.step);
    if (twin == nullptr || twin->markers.empty()) continue;
    if (CKPT_TRY(has_already(names))) {
      shared.insert(names.step);
    } else if (names.step > 0) {
      last_common = std::min(last_common, names.step - 1);
    }
  }
  return set_aside([&](const StepNames& names) { return names.step > last_common && !shared.contains(names.step); })
      .map([](bool) {});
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
