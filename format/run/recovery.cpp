// The half of RunFolder that goes back to a step: resume and rollback.
#include <utility>

#include "format/io/temporary.h"
#include "format/run/joint_reading.h"
#include "format/run/run_folder.h"

namespace ckpt {
namespace {

// Step 0 needs no file: it is where a run begins.
Result<Survey> survey_back(FileSystem& fs, const Path& folder, const Wanted& wanted, const Verifier& verify) {
  if (wanted.step == 0) {
    Listing listing = CKPT_TRY(list_run(fs, folder));
    if (listing.find(0) == nullptr) return Survey{.listing = std::move(listing), .goes_back = true};
  }
  return survey_wanted(fs, folder, wanted, verify);
}

}  // namespace

Result<Survey> RunFolder::survey(const Work& work, Ranks& ranks, const std::optional<Wanted>& wanted) const {
  JointReading reading(ranks, folder_, options_.check, work);
  if (!store_) {
    std::unique_ptr<Source> chosen =
        CKPT_TRY(reading.follow([this](const Path& path) { return Reader::open(fs_, path); }));
    if (!chosen) return Survey();
    const std::uint64_t step = chosen->catalog().manifest().step.value_or(0);
    return Survey{.chosen = OpenStep{step, std::unique_ptr<Reader>(static_cast<Reader*>(chosen.release()))}};
  }
  const Verifier verify{options_.check, [&](const Reader& reader) { return reading.examine(reader, true); }};
  Result<Survey> survey = wanted ? survey_back(fs_, folder_, *wanted, verify) : survey_run(fs_, folder_, verify);
  CKPT_TRY(reading.conclude(survey ? Result<const Source*>(survey->chosen ? survey->chosen->reader.get() : nullptr)
                                   : Failure(survey.error())));
  return survey;
}

Status RunFolder::resume(const Survey& survey, const Retention& retention, const Work& work) {
  if (!store_) return {};
  retention_ = retention;
  has_resumed_ = false;
  CKPT_TRY(store_->recover());
  Listing listing = survey.listing;
  if (survey.goes_back) {
    CKPT_TRY(go_back(listing, survey.chosen ? survey.chosen->step : 0));
  } else if (const std::optional<Intent> intent = listing.intent) {
    CKPT_TRY(store_->roll_back(listing, intent->step));
    record({"rolled_back", intent->step, say("Finished the rollback to step {}, which was cut short.", intent->step)});
  }
  for (const Skipped& skipped : survey.skipped) {
    record(
        {"skipped", skipped.step, skipped.text(survey.goes_back ? "" : ", which moves to aside/"), skipped.why.code});
  }

  if (survey.chosen) CKPT_TRY(settle_steps(listing, *survey.chosen, work));
  CKPT_TRY(store_->open_log(survey.chosen ? std::optional(survey.chosen->step) : std::nullopt));

  listing = CKPT_TRY(list_run(fs_, folder_));
  CKPT_TRY(index_.load(listing, retention_));
  best_ = index_.best() ? std::optional(index_.best()->step) : std::nullopt;
  has_resumed_ = true;
  newest_.reset();
  if (!survey.chosen) return {};
  newest_ = survey.chosen->step;
  record({"resumed", *newest_, say("Resumed from step {}.", *newest_)});
  prune();
  return {};
}

// Leaves every step up to the chosen one marked, and moves all else aside.
Status RunFolder::settle_steps(const Listing& listing, const OpenStep& chosen, const Work& work) {
  std::vector<StepNames> unwanted;
  for (const StepNames& names : listing.steps) {
    if (listing.rolled_back(names.step)) continue;
    if (names.markers.empty() && names.step == chosen.step) {
      CKPT_TRY(mark(chosen, true));
    } else if (names.step > chosen.step || (names.markers.empty() && !CKPT_TRY(adopt(names, work)))) {
      unwanted.push_back(names);
    }
  }
  return store_->set_aside(unwanted);
}

// Finishes the commit of an older file. False if it is damaged; one that merely cannot be read stays as it is.
Result<bool> RunFolder::adopt(const StepNames& names, const Work& work) {
  const Result<OpenStep> step = open_step(fs_, folder_, names);
  Examination found;
  if (step) found = CKPT_TRY(examine(*step->reader, options_.check, work));
  if (step && found.damage.empty()) {
    const bool healthy =
        found.unhealthy.empty() && check_healthy_in_run(fs_, folder_, *step, found.warnings, options_.check);
    return mark(*step, healthy).map([] { return true; });
  }
  const Error& why = step ? found.damage.front() : step.error();
  if (fault_of(why.code) == Fault::system) return true;
  record({"skipped", names.step, "An unmarked file moves to aside/: " + describe(why), why.code});
  return false;
}

Status RunFolder::mark(const OpenStep& step, bool healthy) {
  const Path path = step.reader->path();
  const Digest root = CKPT_TRY(step.reader->root());
  const Marker marker{step.step, path.filename(), step.reader->frame().file_bytes, root, healthy, retention_};
  CKPT_TRY(store_->adopt(marker));
  record({"adopted", step.step, say("Step {} had no marker; it verifies, and is now committed.", step.step)});
  return {};
}

Result<std::optional<Path>> RunFolder::rollback(std::uint64_t step, const Work& work) {
  Survey found = CKPT_TRY(survey(work, Ranks::alone(), Wanted{step}).map_error([](Error error) {
    error.message += " Nothing was moved.";
    return error;
  }));
  has_resumed_ = false;
  CKPT_TRY(store_->recover());
  return go_back(found.listing, step);
}

Result<std::optional<Path>> RunFolder::go_back(Listing& listing, std::uint64_t step) {
  const std::optional<Path> moved_to = CKPT_TRY(store_->roll_back(listing, step));
  if (!moved_to && listing.steps.empty()) return std::nullopt;
  if (!moved_to) {  // a copy of the run may have later steps all the same
    std::vector<Rollback> rollbacks = CKPT_TRY(read_rollbacks(fs_, folder_));
    rollbacks.push_back({step, random_hex()});
    return store_->put_text(kRollbacksName, encode_rollbacks(rollbacks)).map([] { return std::optional<Path>(); });
  }
  record({"rolled_back", step,
          say("Rolled back to step {}; the later steps {}.", step,
              *moved_to == folder_ ? "keep their keys, but no longer count"
                                   : "are in aside/" + moved_to->filename().native())});
  return moved_to;
}

}  // namespace ckpt
