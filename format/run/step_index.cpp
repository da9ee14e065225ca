#include "format/run/step_index.h"

#include <algorithm>
#include <cmath>

#include "format/base/json_value.h"
#include "format/io/files.h"
#include "format/run/log_entries.h"
#include "format/run/survey.h"

namespace ckpt {

Status StepIndex::load(const Listing& listing, std::optional<Retention> policy) {
  names_ = listing.steps;
  std::erase_if(names_, [&](const StepNames& names) { return listing.rolled_back(names.step); });
  for (auto names = names_.rbegin(); names != names_.rend() && !policy; ++names) {
    if (names->markers.empty()) continue;
    const Result<Marker> marker = read_marker(fs_, folder_, *names);
    if (!marker && fault_of(marker.error().code) == Fault::system && marker.error().code != Code::NotFound) {
      return Failure(marker.error());
    }
    if (marker) policy = marker->retention;
  }
  policy_ = policy.value_or(Retention());
  std::vector<StepRecord> records;
  for (const StepNames& names : names_) records.push_back({names.step, read_state(names)});
  {
    const std::lock_guard lock(mutex_);
    records_ = std::move(records);
    scores_ahead_.clear();
  }
  if (policy_.best.empty()) return {};
  return for_each_entry(fs_, folder_ / kLogName,
                        [&](std::uint64_t step, const Value& entry) { note_entry(step, entry); });
}

StepState StepIndex::read_state(const StepNames& names) const {
  if (names.markers.empty()) return StepState::unknown;
  const Result<Marker> marker = read_marker(fs_, folder_, names);
  return !marker               ? StepState::unknown
         : !marker->healthy    ? StepState::unhealthy
         : names.files.empty() ? StepState::lost
                               : StepState::healthy;
}

std::size_t StepIndex::place_of(std::uint64_t step) const {
  return std::ranges::lower_bound(records_, step, {}, &StepRecord::step) - records_.begin();
}

std::vector<StepRecord> StepIndex::records() const {
  const std::lock_guard lock(mutex_);
  return records_;
}

void StepIndex::add(const StepNames& names, bool healthy) {
  const std::uint64_t step = names.step;
  const auto place = static_cast<std::ptrdiff_t>(place_of(step));
  names_.insert(names_.begin() + place, names);
  const std::lock_guard lock(mutex_);
  const auto record =
      records_.insert(records_.begin() + place, {step, healthy ? StepState::healthy : StepState::unhealthy});
  if (scores_ahead_.contains(step)) record->score = scores_ahead_[step];
  scores_ahead_.erase(scores_ahead_.begin(), scores_ahead_.upper_bound(step));
}

void StepIndex::set_score(std::uint64_t step, std::optional<double> score) {
  const std::lock_guard lock(mutex_);
  const std::size_t place = place_of(step);
  if (place < records_.size() && records_[place].step == step) records_[place].score = score;
}

void StepIndex::mark_lost(std::uint64_t step) {
  const std::lock_guard lock(mutex_);
  const std::size_t place = place_of(step);
  if (place < records_.size() && records_[place].step == step && records_[place].state == StepState::healthy) {
    records_[place].state = StepState::lost;
  }
}

void StepIndex::note_line(std::string_view line) {
  const Value entry = policy_.best.empty() ? Value() : parse_json(line, kLogName).value_or(Value());
  if (const std::optional<std::uint64_t> step = entry["step"].count()) note_entry(*step, entry);
}

void StepIndex::note_entry(std::uint64_t step, const Value& entry) {
  for_each_number(entry, [&](const std::string& name, double number) {
    if (name != policy_.best) return;
    const std::lock_guard lock(mutex_);
    if (const std::size_t place = place_of(step); place == records_.size()) {
      std::isfinite(number) ? static_cast<void>(scores_ahead_[step] = number)
                            : static_cast<void>(scores_ahead_.erase(step));
    } else if (records_[place].step == step) {
      records_[place].score = std::isfinite(number) ? std::optional(number) : std::nullopt;
    }
  });
}

std::optional<StepRecord> StepIndex::best() const {
  const std::lock_guard lock(mutex_);
  const std::vector<std::size_t> ranked = rank_steps(policy_, records_, policy_.best.empty() ? 0 : 1);
  return ranked.empty() ? std::nullopt : std::optional(records_[ranked.front()]);
}

bool StepIndex::would_be_best(std::uint64_t step) const {
  const std::lock_guard lock(mutex_);
  if (!scores_ahead_.contains(step)) return false;
  std::vector<StepRecord> records = records_;
  records.push_back({step, StepState::healthy, scores_ahead_.at(step)});
  return std::ranges::count(rank_steps(policy_, records, policy_.keep_best), records.size() - 1) != 0;
}

Result<bool> StepIndex::has_its_size(const StepNames& names) const {
  const Marker marker = CKPT_TRY(read_marker(fs_, folder_, names));
  const Path path = folder_ / marker.file;
  if (!names.listed && CKPT_TRY(fs_.entry(path)) != Entry::file) return false;
  return CKPT_TRY(fs_.open(path, Access::read).and_then(&File::size)) == marker.file_bytes;
}

// A step that somebody has deleted or cut must not cost a whole one. Looking at every step would make each save slower
// than the one before, so of the newest only the first few are looked at.
std::vector<StepRecord> StepIndex::confirmed_records() {
  constexpr std::uint64_t kMostLookedAt = 16;
  for (std::size_t place = 0; place < names_.size(); ++place) {
    if (records_[place].state != StepState::unknown) continue;
    const StepState state = read_state(names_[place]);
    const std::lock_guard lock(mutex_);
    records_[place].state = state;
  }
  std::vector<StepRecord> records = this->records();
  const auto is_there = [&](std::size_t place, bool must_open) {
    const StepNames& names = names_[place];
    const Result<bool> there =
        must_open ? open_step(fs_, folder_, names).map([](const OpenStep&) { return true; }) : has_its_size(names);
    if (there == true) return true;
    // One that merely cannot be read does not count either, but it stays.
    records[place].state =
        !there && there.error().code != Code::NotFound && fault_of(there.error().code) == Fault::system
            ? StepState::unknown
            : StepState::lost;
    return false;
  };
  const std::uint64_t wanted = std::clamp<std::uint64_t>(policy_.keep, 1, kMostLookedAt);
  for (std::size_t place = records.size(), found = 0; place-- > 0 && found < wanted;) {
    if (records[place].state == StepState::healthy && is_there(place, found == 0)) ++found;
  }
  const std::uint64_t best = std::min(policy_.keep_best, kMostLookedAt);
  while (!std::ranges::all_of(rank_steps(policy_, records, best),
                              [&](std::size_t place) { return is_there(place, false); })) {
  }
  return records;
}

// A writer has one spelling for a step, so any other is a copy that somebody made.
bool StepIndex::is_ours_to_delete(const StepNames& names) const {
  if (names.markers.front() != marker_name(names.step)) return false;
  const Result<Marker> marker = read_marker(fs_, folder_, names);
  return marker && marker->file == step_file_name(names.step) && is_own_step(open_step(fs_, folder_, names));
}

std::vector<std::uint64_t> StepIndex::surplus() {
  if (policy_.keep == 0) return {};
  const std::vector<Reasons> reasons = reasons_to_keep(policy_, confirmed_records());
  std::vector<std::uint64_t> steps;
  std::vector<std::uint64_t> gone;
  for (std::size_t place = 0; place < reasons.size(); ++place) {
    const StepNames& names = names_[place];
    if (reasons[place].any()) continue;
    if (!names.listed && fs_.entry(folder_ / names.markers.front()) == Entry::none) {
      gone.push_back(names.step);
    } else if (names.listed || (is_ours_to_delete(names) && !fs_.is_locked(folder_ / step_file_name(names.step)))) {
      steps.push_back(names.step);
    }
  }
  forget(gone);
  return steps;
}

Status StepIndex::remove(const std::vector<std::uint64_t>& steps, const Remove& by) {
  if (steps.empty()) return {};
  std::vector<StepNames> leaving(steps.size());
  std::ranges::transform(steps, leaving.begin(), [&](std::uint64_t step) { return names_[place_of(step)]; });
  std::vector<std::uint64_t> removed;
  Status done = by(leaving, removed);
  forget(removed);
  return done;
}

void StepIndex::forget(const std::vector<std::uint64_t>& steps) {
  if (steps.empty()) return;
  const auto is_listed = [&](const auto& one) { return std::ranges::binary_search(steps, one.step); };
  std::erase_if(names_, is_listed);
  const std::lock_guard lock(mutex_);
  std::erase_if(records_, is_listed);
}

}  // namespace ckpt
