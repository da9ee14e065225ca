#include "format/run/inventory.h"

#include <algorithm>
#include <array>
#include <cmath>

#include "format/base/json.h"
#include "format/base/value_access.h"
#include "format/io/files.h"
#include "format/run/leftovers.h"
#include "format/run/log_entries.h"

namespace ckpt {
namespace {

constexpr auto kStateNames =
    std::to_array<std::string_view>({"running", "finished", "stopped", "failed", "gone", "unknown"});
constexpr auto kHealthNames = std::to_array<std::string_view>({"healthy", "unhealthy", "damaged", "unmarked"});

// The lock is asked about first, so that a writer which ends meanwhile has had its last word.
Status read_events(FileSystem& fs, Inventory& inventory) {
  const bool running = fs.is_locked(inventory.folder / kLockName);
  CKPT_TRY(for_each_entry(fs, inventory.folder / kEventsName, [&](std::uint64_t step, const Value& entry) {
    Event event{std::string(text_of(entry["event"]).value_or("")), step,
                printable(text_of(entry["message"]).value_or(""))};
    event.time = entry["time"].number().value_or(0);
    const auto* const ending = std::find(kStateNames.begin() + 1, kStateNames.end() - 2, event.kind);
    inventory.state = static_cast<RunState>(ending - kStateNames.begin());
    if (event.is_failure()) inventory.last_failure = std::move(event);
  }));
  if (running) inventory.state = RunState::running;
  if (inventory.state == RunState::gone && is_url(inventory.folder)) inventory.state = RunState::unknown;
  return {};
}

Status read_scores(FileSystem& fs, Inventory& inventory) {
  std::vector<ListedStep>& steps = inventory.steps;
  return for_each_entry(fs, inventory.folder / kLogName, [&](std::uint64_t step, const Value& entry) {
    const auto listed =
        std::ranges::lower_bound(steps, step, {}, [](const ListedStep& one) { return one.record.step; });
    if (listed == steps.end() || listed->record.step != step) return;
    for_each_number(entry, [&](const std::string& name, double number) { listed->scores[name] = number; });
  });
}

// What a marker and a file's size can tell.
ListedStep list_step(FileSystem& fs, const Path& folder, const StepNames& names, StepIndex& index) {
  if (const std::optional<Marker>& one = names.listed) {
    return {.path = folder / one->file, .bytes = one->file_bytes, .time = one->time, .is_marked = true};
  }
  const Result<Marker> marker = names.markers.empty() ? Marker() : read_marker(fs, folder, names);
  const std::string file = marker && !marker->file.empty() ? marker->file
                           : names.files.empty()           ? step_file_name(names.step)
                                                           : names.files.front();
  ListedStep listed{.path = folder / file, .bytes = size_or_zero(fs, folder / file)};
  listed.time = fs.modified(listed.path);
  listed.in_use = fs.is_locked(listed.path);
  if (marker && listed.bytes != marker->file_bytes) index.mark_lost(names.step);
  listed.is_marked = !names.markers.empty();
  listed.bad_marker = !marker && fault_of(marker.error().code) != Fault::system;
  return listed;
}

Json step_json(const ListedStep& listed) {
  Json scores = Json::object();
  for (const auto& [name, number] : listed.scores) scores[name] = number;
  return {{"step", listed.record.step},   {"path", listed.path.native()}, {"bytes", listed.bytes},
          {"time", or_null(listed.time)}, {"health", listed.health()},    {"scores", std::move(scores)},
          {"kept", listed.why_kept()}};
}

}  // namespace

std::string_view state_name(RunState state) { return kStateNames.at(static_cast<std::size_t>(state)); }

std::string_view ListedStep::health() const {
  if (record.state == StepState::unknown && is_marked && !bad_marker) return "unreadable";
  return kHealthNames.at(static_cast<std::size_t>(bad_marker ? StepState::lost : record.state));
}

std::vector<std::string> ListedStep::why_kept() const {
  std::vector<std::string> names = kept.names();
  if (in_use) names.emplace_back("in use");
  return names;
}

Result<bool> has_a_run(FileSystem& fs, const Path& folder) {
  const Listing listing = CKPT_TRY(list_run(fs, folder));
  return listing.has_head ||
         std::ranges::any_of(listing.steps, [](const StepNames& names) { return !names.files.empty(); }) ||
         (fs.entry(folder / kLockName) == Entry::file &&
          (fs.entry(folder / kEventsName) == Entry::file || fs.is_locked(folder / kLockName)));
}

Result<RunState> state_of_run(FileSystem& fs, const Path& folder) {
  if (fs.is_locked(folder / kLockName)) return RunState::running;
  Inventory inventory{.folder = folder};
  return read_events(fs, inventory).map([&] { return inventory.state; });
}

Result<Inventory> take_inventory(FileSystem& fs, const Path& folder, Scores scores) {
  Inventory inventory{.folder = folder};
  CKPT_TRY(read_events(fs, inventory));
  const Listing listing = CKPT_TRY(list_run(fs, folder));
  StepIndex index(fs, folder);
  CKPT_TRY(index.load(listing));
  inventory.policy = index.policy();
  for (const StepNames& names : index.names()) inventory.steps.push_back(list_step(fs, folder, names, index));
  const std::vector<StepRecord> records = index.confirmed_records();
  const std::vector<Reasons> reasons = reasons_to_keep(index.policy(), records);
  for (std::size_t place = records.size(); place-- > 0;) {
    inventory.steps[place].record = records[place];
    inventory.steps[place].kept = reasons[place];
    const StepNames& names = index.names()[place];
    const bool may_resume = records[place].state == StepState::healthy || names.markers.empty();
    if (!inventory.resume && may_resume && open_step(fs, folder, names)) inventory.resume = names.step;
  }
  for (const std::size_t place : rank_steps(index.policy(), records, 1)) {
    if (!inventory.best) inventory.best = records[place].step;
  }
  // A live writer may have pruned some since they were listed.
  std::erase_if(inventory.steps, [&](const ListedStep& one) {
    return !one.time && fs.entry(one.path) == Entry::none &&
           fs.entry(folder / marker_name(one.record.step)) == Entry::none;
  });
  if (scores == Scores::of_every_step) CKPT_TRY(read_scores(fs, inventory));
  inventory.freeable_bytes = CKPT_TRY(find_leftovers(fs, folder, listing, index, inventory.resume)).bytes;
  return inventory;
}

const ListedStep* Inventory::find(std::optional<std::uint64_t> step) const {
  const auto found = std::ranges::find(steps, step, [](const ListedStep& one) { return one.record.step; });
  return found != steps.end() ? &*found : nullptr;
}

std::string inventory_json(const Inventory& inventory) {
  const ListedStep* resume = inventory.find(inventory.resume);
  Json result{{"path", inventory.folder.native()}, {"step", or_null(inventory.resume)}};
  result["age"] =
      resume != nullptr && resume->time ? Json(std::max(0.0, seconds_since_1970() - *resume->time)) : Json();
  result["best"] = or_null(inventory.best);
  result["live"] = inventory.state == RunState::unknown ? Json() : Json(inventory.state == RunState::running);
  result["state"] = state_name(inventory.state);
  result["freeable_bytes"] = inventory.freeable_bytes;
  result["last_failure"] = inventory.last_failure ? Json::parse(inventory.last_failure->json()) : Json();
  result["steps"] = Json::array();
  for (const ListedStep& listed : inventory.steps) result["steps"].push_back(step_json(listed));
  return json_line(result);
}

}  // namespace ckpt
