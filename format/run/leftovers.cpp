#include "format/run/leftovers.h"

#include <algorithm>
#include <set>

#include "format/io/files.h"
#include "format/run/aside.h"
#include "format/run/head_writer.h"
#include "format/run/step_store.h"

namespace ckpt {
namespace {

// As for any step, but in aside/ its two names may have a number after them.
bool is_own_file(FileSystem& fs, const Path& folder, const StepNames& plain, const std::string& suffix) {
  const Result<Marker> marker = read_marker(fs, folder, {plain.step, {marker_name(plain.step) + suffix}});
  if (!marker || marker->file != plain.files.front() || marker->file != step_file_name(plain.step)) return false;
  const Result<std::unique_ptr<Reader>> reader = Reader::open(fs, folder / (marker->file + suffix));
  const Result<Digest> root = reader ? (*reader)->root() : Failure(reader.error());
  return root ? *root == marker->root : is_own_step(Failure(root.error()));
}

Status add_aside(FileSystem& fs, const Path& folder, bool is_top, Leftovers& found) {
  if (CKPT_TRY(fs.entry(folder)) != Entry::folder) return {};
  if (fs.is_link(folder)) {
    found.others.push_back(folder);
    return {};
  }
  std::vector<std::string> names = CKPT_TRY(fs.list(folder));
  std::ranges::sort(names, std::greater());  // files before their markers, which tell whose they are
  const std::vector<std::string> temporaries = CKPT_TRY(list_run(fs, folder)).temporaries;
  std::set<std::string> needed;
  for (const std::string& name : names) {
    if (is_top && is_rollback_name(name) && fs.entry(folder / name) == Entry::folder) {
      CKPT_TRY(add_aside(fs, folder / name, false, found));
      continue;
    }
    const std::size_t dot = name.rfind('.');
    const std::string suffix = dot != name.npos && parse_count(name.substr(dot + 1)) ? name.substr(dot) : "";
    const StepNames plain = step_named(name.substr(0, name.size() - suffix.size()));
    bool own = name == kLogName || name == kEventsName || std::ranges::count(temporaries, name) != 0;
    if (!plain.files.empty()) {
      own = is_own_file(fs, folder, plain, suffix);
      if (!own && plain.files.front() == step_file_name(plain.step)) needed.insert(marker_name(plain.step) + suffix);
    } else if (!plain.markers.empty()) {
      own = plain.markers.front() == marker_name(plain.step) && !needed.contains(name) &&
            read_marker(fs, folder, {plain.step, {name}});
    }
    (own && fs.entry(folder / name) == Entry::file ? found.files : found.others).push_back(folder / name);
  }
  return {};
}

// A damaged best step must not cost the best whole one.
Status verify_the_best(FileSystem& fs, const Path& folder, StepIndex& index, const Verifier& verify) {
  std::set<std::size_t> verified;
  while (index.policy().keep != 0) {
    const std::vector<std::size_t> best = rank_steps(index.policy(), index.records(), index.policy().keep_best);
    const auto next = std::ranges::find_if(best, [&](std::size_t place) { return verified.insert(place).second; });
    if (next == best.end()) break;
    const Result<OpenStep> step = open_usable_step(fs, folder, index.names()[*next], verify);
    if (!step && fault_of(step.error().code) == Fault::system) return Failure(step.error());
    if (!step) index.mark_lost(index.names()[*next].step);
  }
  return {};
}

Status remove_leftovers(FileSystem& fs, const Path& folder, StepIndex& index, const Leftovers& found) {
  CKPT_TRY(sync_leftovers(fs, folder));
  if (!found.steps.empty() && fs.entry(folder / kLogName) == Entry::file) {
    CKPT_TRY(fs.open(folder / kLogName, Access::read).and_then(&File::sync));
  }
  CKPT_TRY(index.remove(found.steps, std::bind_front(remove_from_folder, std::ref(fs), folder)));
  std::set<Path, std::greater<>> emptied;
  for (const Path& file : found.files) {
    CKPT_TRY(fs.remove(file));
    if (folder_of(file) != folder_of(folder / kLogName)) emptied.insert({folder_of(file), folder / kAsideName});
  }
  for (const Path& inner : emptied) {
    if (fs.list(inner) == std::vector<std::string>()) std::ignore = fs.remove(inner);
  }
  return {};
}

Result<Leftovers> find_in_bucket(FileSystem& fs, const Path& folder, StepIndex& index,
                                 std::optional<std::uint64_t> usable) {
  Leftovers found;
  const RunHead head = CKPT_TRY(read_run_head(fs, folder)).value_or(RunHead());
  const std::set<std::string> listed = head.names();
  for (const std::string& name : CKPT_TRY(fs.list(folder))) {
    if (!head.is_from_earlier_writer(name) || listed.contains(name)) continue;
    found.files.push_back(folder / name);
    found.bytes += size_or_zero(fs, folder / name);
  }
  if (!usable) return found;
  found.steps = index.surplus();
  std::erase(found.steps, *usable);
  for (const Marker& step : head.steps)
    found.bytes += std::ranges::binary_search(found.steps, step.step) ? step.file_bytes : 0;
  for (const std::vector<Marker>* unused : {&head.aside, &head.rolled_back}) {
    for (const Marker& step : *unused) {
      found.files.push_back(folder / step.file);
      found.bytes += step.file_bytes;
    }
  }
  return found;
}

// Fails with Locked if the steps are no longer those that were judged.
Status remove_from_bucket(FileSystem& fs, const Path& folder, const Listing& judged, const Leftovers& found) {
  HeadWriter visitor = CKPT_TRY(HeadWriter::visit(fs, folder));
  const std::set<Path> files(found.files.begin(), found.files.end());
  const auto leaves = [&](const Marker& one) { return std::ranges::binary_search(found.steps, one.step); };
  std::vector<Marker> before(judged.steps.size());
  std::ranges::transform(judged.steps, before.begin(), [](const StepNames& names) { return names.listed.value(); });
  std::vector<Marker> after = before;
  std::erase_if(after, leaves);
  CKPT_TRY(visitor.swap([&](RunHead& head) -> Status {
    if (head.steps != before && head.steps != after) return fail(Code::Locked, "");
    head.steps = after;
    for (std::vector<Marker>* unused : {&head.aside, &head.rolled_back}) {
      std::erase_if(*unused, [&](const Marker& one) { return files.contains(folder / one.file); });
    }
    return {};
  }));
  for (const Marker& one : before) CKPT_TRY(leaves(one) ? fs.remove(folder / one.file) : Status());
  for (const Path& file : files) CKPT_TRY(fs.remove(file));
  for (const std::string& name : visitor.head().uploads)
    CKPT_TRY(visitor.store().abort_uploads(folder / name, is_abandoned));
  return {};
}

}  // namespace

Result<Leftovers> find_leftovers(FileSystem& fs, const Path& folder, const Listing& listing, StepIndex& index,
                                 std::optional<std::uint64_t> usable) {
  if (listing.has_head) return find_in_bucket(fs, folder, index, usable);
  Leftovers found;
  for (const std::string& name : listing.temporaries) {
    if (!fs.is_locked(folder / name) && fs.entry(folder / name) == Entry::file) found.files.push_back(folder / name);
  }
  // An unfinished rollback still needs its folder.
  if (usable && !listing.intent) {
    found.steps = index.surplus();
    std::erase(found.steps, *usable);
    CKPT_TRY(add_aside(fs, folder / kAsideName, true, found));
  }
  for (const Path& file : found.files) found.bytes += size_or_zero(fs, file);
  for (const std::uint64_t step : found.steps) found.bytes += size_or_zero(fs, folder / step_file_name(step));
  return found;
}

Result<Leftovers> prune_run(FileSystem& fs, const Path& folder, const Pruning& how) {
  const Failure live = at(folder.native(), fail(Code::Locked, "the run is being written, and is spared."));
  if (fs.is_locked(folder / kLockName)) return live;
  const Survey survey = CKPT_TRY(survey_run(fs, folder, how.verify));
  const Listing& listing = survey.listing;
  StepIndex index(fs, folder);
  CKPT_TRY(index.load(listing));
  const Retention policy = CKPT_TRY(at(folder.native(), how.policy(index.policy())));
  if (policy != index.policy()) CKPT_TRY(index.load(listing, policy));
  for (const Skipped& skipped : survey.skipped) index.mark_lost(skipped.step);
  const std::uint64_t log_bytes = size_or_zero(fs, folder / kLogName);
  CKPT_TRY(verify_the_best(fs, folder, index, how.verify));

  Result<std::unique_ptr<Lock>> lock = how.dry_run || listing.has_head ? nullptr : fs.lock(folder / kLockName);
  if (!lock) return lock.error().code == Code::Locked ? live : Failure(lock.error());
  const Listing now = CKPT_TRY(list_run(fs, folder));
  if (now.steps != listing.steps || now.intent != listing.intent || size_or_zero(fs, folder / kLogName) != log_bytes)
    return live;
  if (policy.keep != 0 && policy.keep_best != 0 && survey.chosen && !index.best()) {
    return at(folder.native(), fail(Code::BadUsage,
                                    "the log has no {} for any healthy step, so none would be kept as the "
                                    "best. Nothing was removed.",
                                    policy.best));
  }
  const std::optional<std::uint64_t> usable = survey.chosen ? std::optional(survey.chosen->step) : std::nullopt;
  const Leftovers found = CKPT_TRY(find_leftovers(fs, folder, listing, index, usable));
  if (how.dry_run) return found;
  const Status removed =
      listing.has_head ? remove_from_bucket(fs, folder, listing, found) : remove_leftovers(fs, folder, index, found);
  if (removed) return found;
  return removed.error().code == Code::Locked ? live : Failure(removed.error());
}

}  // namespace ckpt
