#include "format/run/survey.h"

#include <fmt/ranges.h>

#include <algorithm>

#include "format/file/buffers.h"
#include "format/run/step_index.h"

namespace ckpt {
namespace {

Failure none_usable(const Path& folder, const std::vector<Skipped>& skipped) {
  constexpr std::size_t kMostShown = 10;
  Failure failure = fail(Code::NoUsableStep, "the folder has steps, but none is usable. Nothing was changed.");
  std::string& message = failure.value().message;
  for (std::size_t index = 0; index < std::min(skipped.size(), kMostShown); ++index) {
    message += "\n  " + describe(skipped[index].why);
  }
  if (skipped.size() > kMostShown) message += say("\n  and {} more", skipped.size() - kMostShown);
  message += "\nPut back a good copy of a step file, or start again in another folder.";
  return at(folder.native(), std::move(failure));
}

Result<Survey> survey_listing(FileSystem& fs, const Path& folder, Listing listing, const Verifier& verify) {
  Survey survey{.listing = std::move(listing)};
  for (auto names = survey.listing.steps.rbegin(); names != survey.listing.steps.rend(); ++names) {
    if (survey.listing.rolled_back(names->step)) continue;
    Result<OpenStep> step = open_usable_step(fs, folder, *names, verify);
    if (step) {
      survey.chosen = std::move(*step);
      return survey;
    }
    if (fault_of(step.error().code) == Fault::system) {
      step.error().message += say(" Step {} may well be whole, so no older one is used in its place.", names->step);
      return Failure(std::move(step.error()));
    }
    survey.skipped.push_back({names->step, std::move(step.error())});
  }
  if (!survey.skipped.empty()) return none_usable(folder, survey.skipped);
  return survey;
}

std::string steps_text(const std::vector<std::uint64_t>& steps) {
  constexpr std::size_t kMostShown = 20;
  const std::span shown = std::span(steps).last(std::min(steps.size(), kMostShown));
  return steps.empty() ? "none" : fmt::format("{}{}", steps.size() > kMostShown ? "..., " : "", fmt::join(shown, ", "));
}

Result<Survey> survey_best(FileSystem& fs, const Path& folder, Survey survey, const Verifier& verify) {
  StepIndex index(fs, folder);
  CKPT_TRY(index.load(survey.listing));
  const std::string& score = index.policy().best;
  const std::vector<StepRecord> records = index.records();
  for (const std::size_t place : rank_steps(index.policy(), records, records.size())) {
    Result<OpenStep> step = open_usable_step(fs, folder, index.names()[place], verify);
    if (step) {
      survey.chosen = std::move(*step);
      return survey;
    }
    if (fault_of(step.error().code) == Fault::system) return Failure(std::move(step.error()));
    survey.skipped.push_back({records[place].step, std::move(step.error())});
  }
  if (!survey.skipped.empty()) return none_usable(folder, survey.skipped);
  if (records.empty()) return no_step_yet(folder);
  return at(folder.native(),
            score.empty()
                ? fail(Code::NoUsableStep, "no step is the best, since the run's writer has named no score.")
                : fail(Code::NoUsableStep, "no step is the best, since the log has no {} for any healthy one.", score));
}

}  // namespace

Result<OpenStep> open_step(FileSystem& fs, const Path& folder, const StepNames& names) {
  OpenStep open{.step = names.step};
  if (!names.markers.empty()) open.marker = CKPT_TRY(read_marker(fs, folder, names));
  const Path path = folder / (open.marker ? open.marker->file : names.files.at(0));
  if (CKPT_TRY(fs.entry(path)) != Entry::file) {
    return at(path.native(), fail(Code::MissingStepFile, "the file of step {} is gone.", names.step));
  }
  open.reader = CKPT_TRY(Reader::open(fs, path));
  const Digest root = CKPT_TRY(open.reader->root());
  if (open.marker && (open.marker->root != root || open.marker->file_bytes != open.reader->frame().file_bytes)) {
    return at(path.native(),
              fail(Code::MarkerMismatch, "this is not the file that {} was written for; it may be another run's.",
                   names.markers.front()));
  }
  if (const std::optional<std::uint64_t> inside = open.reader->catalog().manifest().step; inside != names.step) {
    return at(path.native(), fail(Code::StepMismatch, "the file is named for step {}, but holds {}.", names.step,
                                  inside ? say("step {}", *inside) : std::string("no step")));
  }
  return open;
}

bool is_own_step(const Result<OpenStep>& step) {
  if (step) return step->marker.has_value();
  const auto decay = {Code::MissingStepFile,      Code::EmptyFile,         Code::Truncated, Code::TrailingBytes,
                      Code::HeaderDigestMismatch, Code::RootDigestMismatch};
  return std::ranges::count(decay, step.error().code) != 0;
}

// The nearest step tells what has just changed. The oldest tells of steps that were marked without this rule.
std::optional<Error> spoiled_since_earlier(FileSystem& fs, const Path& folder, std::span<const StepNames> earlier,
                                           std::span<const Error> warnings, const HealthCheck& check) {
  for (const bool from_oldest : {true, false}) {
    for (std::size_t count = 0; count < earlier.size() && !warnings.empty(); ++count) {
      const StepNames& names = earlier[from_oldest ? count : earlier.size() - 1 - count];
      if (names.markers.empty()) continue;
      const Result<OpenStep> open = open_step(fs, folder, names);
      if (!open || !open->marker->healthy) continue;
      if (std::optional<Error> spoiled = first_spoiled(warnings, *open->reader, check)) return spoiled;
      break;
    }
  }
  return std::nullopt;
}

Status check_healthy_in_run(FileSystem& fs, const Path& folder, const OpenStep& step,
                            const std::vector<Error>& warnings, const HealthCheck& check) {
  const std::vector<Error> of_buffers = buffer_warnings(step.reader->catalog(), warnings);
  std::vector<StepNames> earlier;
  if (!of_buffers.empty()) earlier = list_run(fs, folder).value_or(Listing()).steps;
  std::erase_if(earlier, [&](const StepNames& names) { return names.step >= step.step; });
  if (std::optional<Error> spoiled = spoiled_since_earlier(fs, folder, earlier, of_buffers, check)) {
    return Failure(std::move(*spoiled));
  }
  if (!step.marker || step.marker->healthy) return {};
  return at(step.reader->path(), fail(Code::NonFinite, "the step was marked unhealthy when it was saved."));
}

Verifier whole_verifier(const HealthCheck& check, const Work& work) {
  return {check, [check, work](const Reader& reader) { return examine(reader, check, work); }};
}

Result<OpenStep> open_usable_step(FileSystem& fs, const Path& folder, const StepNames& names, const Verifier& verify) {
  OpenStep open = CKPT_TRY(open_step(fs, folder, names));
  const Examination found = CKPT_TRY(verify.examine(*open.reader));
  CKPT_TRY(found.verdict());
  CKPT_TRY(check_healthy_in_run(fs, folder, open, found.warnings, verify.check));
  return open;
}

Failure no_step_yet(const Path& folder) {
  return at(folder.native(), fail(Code::NoUsableStep, "no step has been saved here yet."));
}

Result<Survey> survey_run(FileSystem& fs, const Path& folder, const Verifier& verify) {
  return survey_listing(fs, folder, CKPT_TRY(list_run(fs, folder)), verify);
}

Failure no_such_step(const Path& folder, std::uint64_t step, const std::vector<std::uint64_t>& steps) {
  return at(folder.native(),
            fail(Code::NoUsableStep, "the run has no step {}. Its steps: {}.", step, steps_text(steps)));
}

Result<Survey> survey_wanted(FileSystem& fs, const Path& folder, const Wanted& wanted, const Verifier& verify) {
  Survey survey{.listing = CKPT_TRY(list_run(fs, folder)), .goes_back = true};
  if (!wanted.step) return survey_best(fs, folder, std::move(survey), verify);
  std::vector<std::uint64_t> steps;
  for (const StepNames& names : survey.listing.steps) {
    if (!names.files.empty() && !survey.listing.rolled_back(names.step)) steps.push_back(names.step);
  }
  const StepNames* names = survey.listing.find(*wanted.step);
  if (names == nullptr || survey.listing.rolled_back(*wanted.step)) return no_such_step(folder, *wanted.step, steps);
  survey.chosen = CKPT_TRY(open_usable_step(fs, folder, *names, verify).map_error([&](Error error) {
    error.message += say(" The run's steps: {}.", steps_text(steps));
    return error;
  }));
  return survey;
}

Result<std::unique_ptr<Lock>> hold_step(FileSystem& fs, const Path& folder, const StepNames& names) {
  if (is_url(folder) || names.listed) return nullptr;
  const Marker marker = CKPT_TRY(read_marker(fs, folder, names));
  std::unique_ptr<Lock> lock = CKPT_TRY(fs.lock_shared(folder / marker.file));
  CKPT_TRY(read_marker(fs, folder, names));
  return lock;
}

Result<Survey> find_latest(FileSystem& fs, const Path& folder, const Verifier& verify) {
  constexpr int kMostListings = 100;
  Listing listing = CKPT_TRY(list_run(fs, folder));
  for (int listings = 1;; ++listings) {
    Result<Survey> survey = survey_listing(fs, folder, listing, verify);
    if (survey && !survey->chosen) {
      survey = no_step_yet(folder);
    }
    if (!survey && survey.error().code == Code::Cancelled) return survey;
    // A step that is damaged stays so; one that vanished shows as a changed listing.
    const bool vanished = !survey || std::ranges::any_of(survey->skipped, [](const Skipped& skipped) {
      return skipped.why.code == Code::MissingStepFile;
    });
    if (!vanished || listings == kMostListings) return survey;
    Listing again = CKPT_TRY(list_run(fs, folder));
    if (again.steps == listing.steps && again.intent == listing.intent) return survey;
    listing = std::move(again);
  }
}

}  // namespace ckpt
