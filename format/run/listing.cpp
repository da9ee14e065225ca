#include "format/run/listing.h"

#include <algorithm>
#include <map>

#include "format/io/files.h"
#include "format/io/temporary.h"
#include "format/run/head.h"
#include "format/run/line_log.h"
#include "format/run/marker_json.h"

namespace ckpt {
namespace {

constexpr std::uint64_t kMaxSmallFileBytes = 4096;

std::optional<std::uint64_t> number_between(std::string_view name, std::string_view prefix, std::string_view suffix) {
  if (name.size() < prefix.size() + suffix.size() || !name.starts_with(prefix) || !name.ends_with(suffix)) return {};
  return parse_count(name.substr(prefix.size(), name.size() - prefix.size() - suffix.size()));
}

std::optional<std::uint64_t> step_of_file(std::string_view name) { return number_between(name, "step_", ".ckpt"); }
std::optional<std::uint64_t> rollback_number(std::string_view name) { return number_between(name, "rollback_", ""); }

// Only what a writer of this folder could have left: other people's files stay.
bool is_temporary(std::string_view name) {
  const std::optional<std::string_view> destination = destination_of(name);
  return name == kProbeName || (destination && is_run_file(*destination));
}

void put_first(std::vector<std::string>& names, const std::string& usual) {
  std::ranges::sort(names, {}, [&](const std::string& name) { return std::pair(name != usual, name); });
}

// The parser would take a zero byte, which is what a power cut leaves, for the end of the text.
Json parse_whole(std::string_view text) {
  return text.find('\0') == std::string_view::npos ? Json::parse(text, nullptr, false) : Json();
}

Listing listing_of(const RunHead& head) {
  Listing listing{.has_flags = head.texts.contains(kFlagsName), .has_head = true};
  for (const Marker& step : head.steps) listing.steps.push_back(names_of(step));
  return listing;
}

}  // namespace

std::string step_file_name(std::uint64_t step) { return fmt::format("step_{:08}.ckpt", step); }

std::string marker_name(std::uint64_t step) { return fmt::format("DONE_{:08}", step); }

bool is_run_file(std::string_view name) {
  const auto names = {kFlagsName,   kLogName,    kEventsName, kRollbacksName,
                      kRunHeadName, kIntentName, kLockName,   kProbeName};
  return step_of_file(name) || number_between(name, "DONE_", "") || std::ranges::count(names, name) != 0;
}

StepNames step_named(const std::string& name) {
  if (const auto step = number_between(name, "DONE_", "")) return {*step, {name}, {}};
  if (const auto step = step_of_file(name)) return {*step, {}, {name}};
  return {};
}

const StepNames* Listing::find(std::uint64_t step) const {
  const auto found = std::ranges::lower_bound(steps, step, {}, &StepNames::step);
  return found == steps.end() || found->step != step ? nullptr : &*found;
}

Result<Listing> list_run(FileSystem& fs, const Path& folder) {
  // Other programs copy runs between folders and buckets as they are, so either form may be in either place.
  std::vector<std::string> entries =
      is_url(folder) ? std::vector<std::string>{kRunHeadName} : CKPT_TRY(fs.list(folder));
  if (std::ranges::count(entries, kRunHeadName) != 0) {
    if (const std::optional<RunHead> head = CKPT_TRY(read_run_head(fs, folder))) return listing_of(*head);
    entries = CKPT_TRY(fs.list(folder));
  }
  Listing listing;
  std::map<std::uint64_t, StepNames> steps;
  std::ranges::sort(entries);
  for (const std::string& name : entries) {
    if (const auto marked = number_between(name, "DONE_", "")) steps[*marked].markers.push_back(name);
    if (const auto stored = step_of_file(name)) steps[*stored].files.push_back(name);
    if (is_temporary(name)) listing.temporaries.push_back(name);
    if (name == kFlagsName) listing.has_flags = true;
    if (name != kIntentName) continue;
    const Path path = folder / name;
    const Result<Intent> intent = at(path.native(), read_whole(fs, path, kMaxSmallFileBytes).and_then(decode_intent));
    if (!intent && intent.error().code == Code::NotFound) continue;  // the rollback has just finished
    listing.intent = CKPT_TRY(intent);
  }
  for (auto& [step, names] : steps) {
    names.step = step;
    put_first(names.markers, marker_name(step));
    put_first(names.files, step_file_name(step));
    listing.steps.push_back(std::move(names));
  }
  return listing;
}

bool has_been_opened(FileSystem& fs, const Path& folder) {
  return fs.entry(folder / kLockName) == Entry::file || fs.entry(folder / kRunHeadName) == Entry::file;
}

Path resolve_step(FileSystem& fs, const Path& path) {
  const std::optional<std::uint64_t> step = step_of_file(path.filename().native());
  if (!step || fs.entry(path) != Entry::none) return path;
  const Listing listing = list_run(fs, folder_of(path)).value_or(Listing());
  const StepNames* names = listing.find(*step);
  return names != nullptr && names->listed ? Path(path).replace_filename(names->listed->file) : path;
}

Result<Marker> read_marker(FileSystem& fs, const Path& folder, const StepNames& names) {
  if (names.listed) return *names.listed;
  const Path path = folder / names.markers.at(0);
  const Result<std::string> text = read_whole(fs, path, kMaxSmallFileBytes);
  if (!text && text.error().code != Code::FileTooLarge) return Failure(text.error());
  return at(path.native(), decode_marker(text.value_or(""), names.step));
}

StepNames names_of(const Marker& listed) { return {listed.step, {kRunHeadName}, {listed.file}, listed}; }

std::string encode_marker(const Marker& marker) {
  Json object = marker_json(marker);
  add_retention(object, marker.retention);
  return object.dump() + "\n";
}

Result<Marker> decode_marker(std::string_view text, std::uint64_t step) {
  const std::optional<Marker> marker = marker_in(parse_whole(text));
  if (marker && marker->step == step && step_of_file(marker->file) == step) return *marker;
  return fail(Code::MalformedMarker,
              "the marker is {}. If it is deleted, a resume will verify the step's file and mark it again.",
              text.empty() ? "empty or far too long" : "damaged, or is another step's");
}

std::string encode_intent(const Intent& intent) {
  return Json{{"step", intent.step}, {"folder", intent.folder}, {"id", intent.id}}.dump() + "\n";
}

Result<Intent> decode_intent(std::string_view text) {
  const Json object = parse_whole(text);
  if (has(object, "step", Json::value_t::number_unsigned) && has(object, "folder", Json::value_t::string)) {
    const Intent intent{object["step"], object["folder"],
                        object[has(object, "id", Json::value_t::string) ? "id" : "folder"]};
    if (rollback_number(intent.folder)) return intent;
  }
  return fail(Code::MalformedRunFile, "the record of a rollback is damaged. Delete it, and roll back again.");
}

Result<std::vector<Rollback>> read_rollbacks(FileSystem& fs, const Path& folder) {
  std::vector<Rollback> rollbacks;
  const std::unique_ptr<File> file = CKPT_TRY(open_text(fs, folder / kRollbacksName));
  if (!file) return rollbacks;
  bool is_ours = true;
  CKPT_TRY(for_each_line(*file, [&](const std::string& line, std::uint64_t) {
    const Json entry = parse_whole(line);
    is_ours = has(entry, "step", Json::value_t::number_unsigned) && has(entry, "id", Json::value_t::string);
    if (is_ours) rollbacks.push_back({entry["step"], entry["id"]});
    return is_ours;
  }));
  if (is_ours && (!rollbacks.empty() || file->size() == 0U)) return rollbacks;
  return at(file->path().native(),
            fail(Code::MalformedRunFile, "this is damaged, or is no run's record of its rollbacks. Move it away."));
}

std::string encode_rollbacks(const std::vector<Rollback>& rollbacks) {
  std::string text;
  for (const Rollback& one : rollbacks) text += json_line({{"step", one.step}, {"id", one.id}}) + "\n";
  return text;
}

bool is_rollback_name(std::string_view name) { return rollback_number(name).has_value(); }

std::string next_rollback_name(const std::vector<std::string>& taken) {
  std::uint64_t last = 0;
  for (const std::string& name : taken) last = std::max(last, rollback_number(name).value_or(0));
  return fmt::format("rollback_{:04}", last + 1);
}

}  // namespace ckpt
