#include "format/open.h"

#include "format/file/lookalike.h"
#include "format/foreign/identify.h"
#include "format/foreign/torch/adopt_again.h"
#include "format/io/files.h"

namespace ckpt {
namespace {

using Opened = Result<std::unique_ptr<Source>>;

Result<Examination> examine_as_told(const Source& source, const OpenOptions& options, bool with_check) {
  if (options.reading != nullptr) return options.reading->examine(source, with_check);
  return examine(source, with_check ? options.check : HealthCheck(), options.work);
}

Verifier verifier_of(const OpenOptions& options) {
  return {options.check, [&options](const Reader& reader) { return examine_as_told(reader, options, true); }};
}

Opened open_file(FileSystem& fs, const Path& path, const OpenOptions& options) {
  std::unique_ptr<File> file = CKPT_TRY(fs.open(path, Access::read));
  const std::string start = CKPT_TRY(read_start(*file, kSniffBytes));
  Opened source = foreign::open_foreign_file(fs, path, start, options.param_names);
  if (!source || *source) return source;
  return foreign::pair_again(fs, CKPT_TRY(Reader::open(std::move(file))), options.param_names);
}

Opened open_entry(FileSystem& fs, const Path& path, Entry entry, const OpenOptions& options, bool verify) {
  const bool folder = entry == Entry::folder;
  // Where a framework wants a folder for each checkpoint, Python's adapters put their one file in it.
  if (folder && fs.entry(path / "state.ckpt") == Entry::file)
    return open_entry(fs, path / "state.ckpt", Entry::file, options, verify);
  Opened source = folder ? foreign::open_foreign_folder(fs, path, options.param_names)
                         : open_file(fs, entry == Entry::none ? resolve_step(fs, path) : path, options);
  if (source && verify) CKPT_TRY(examine_as_told(**source, options, false).and_then(&Examination::verdict));
  return at(path.native(), std::move(source));
}

Opened open_one(FileSystem& fs, const Path& path, const OpenOptions& options, bool verify = false) {
  return open_entry(fs, path, CKPT_TRY(fs.entry(path)), options, verify);
}

Opened open_usable_foreign(FileSystem& fs, const Path& step, const OpenOptions& options) {
  Opened source = open_one(fs, step, options);
  Status usable = source ? foreign::check_finished(fs, step) : Failure(source.error());
  if (usable) usable = examine_as_told(**source, options, true).and_then(&Examination::verdict);
  return usable ? std::move(source) : Failure(usable.error());
}

// Each step of a folder, oldest first, with what opens it if it is usable.
using StepOpeners = std::vector<std::pair<std::uint64_t, std::function<Opened()>>>;

Result<StepOpeners> list_steps(FileSystem& fs, const Path& folder, const OpenOptions& options) {
  StepOpeners steps;
  if (CKPT_TRY(is_run_folder(fs, folder))) {
    const Listing listing = CKPT_TRY(list_run(fs, folder));
    for (const StepNames& names : listing.steps) {
      if (listing.rolled_back(names.step)) continue;
      steps.emplace_back(names.step, [&, names]() -> Opened {
        return CKPT_TRY(open_usable_step(fs, folder, names, verifier_of(options))).reader;
      });
    }
  } else if (CKPT_TRY(fs.entry(folder)) != Entry::file) {
    for (const foreign::ForeignStep& step : CKPT_TRY(foreign::list_foreign_steps(fs, folder))) {
      steps.emplace_back(step.step, [&, step] { return open_usable_foreign(fs, step.path, options); });
    }
  }
  return steps;
}

// The oldest step is taken as it is, since there is nothing to prefer to it.
Opened open_latest_foreign(FileSystem& fs, std::span<const foreign::ForeignStep> steps, const OpenOptions& options,
                           bool verify) {
  for (; steps.size() > 1; steps = steps.first(steps.size() - 1)) {
    Opened source = open_usable_foreign(fs, steps.back().path, options);
    if (source || fault_of(source.error().code) != Fault::rejected) return source;
    if (options.on_skip) options.on_skip({steps.back().step, source.error()});
  }
  return open_one(fs, steps.front().path, options, verify);
}

Opened open_wanted_foreign(FileSystem& fs, const Path& path, const Wanted& wanted, const OpenOptions& options) {
  std::vector<std::uint64_t> numbers;
  for (const auto& [step, open] : CKPT_TRY(list_steps(fs, path, options))) {
    if (step == wanted.step) return open();
    numbers.push_back(step);
  }
  if (wanted.step && !numbers.empty()) return no_such_step(path, *wanted.step, numbers);
  if (has_been_opened(fs, path)) return no_step_yet(path);
  return at(path.native(), fail(Code::BadUsage, "{}",
                                numbers.empty() ? "a step is asked for, and this is no run's folder."
                                                : "only a run of ours knows its best step. Give a step's number."));
}

Opened open_any(FileSystem& fs, const Path& path, const OpenOptions& options, bool verify) {
  const Entry entry = CKPT_TRY(fs.entry(path));  // in a store each such question is a request
  if (entry == Entry::folder && CKPT_TRY(is_run_folder(fs, path))) return open_latest(fs, path, options);
  if (options.wanted) return open_wanted_foreign(fs, path, *options.wanted, options);
  if (entry == Entry::folder) {
    const std::vector<foreign::ForeignStep> steps = CKPT_TRY(foreign::list_foreign_steps(fs, path));
    if (!steps.empty()) return open_latest_foreign(fs, steps, options, verify);
  }
  Opened source = open_entry(fs, path, entry, options, verify);
  // A run from Python has no run.json, so before its first save only its lock or its head shows what the folder is.
  if (!source && source.error().code == Code::UnknownFormat && has_been_opened(fs, path)) {
    return no_step_yet(path);
  }
  return source;
}

}  // namespace

Result<bool> is_run_folder(FileSystem& fs, const Path& path) {
  if (CKPT_TRY(fs.entry(path)) != Entry::folder || foreign::is_llmc_run(CKPT_TRY(fs.list(path)))) return false;
  return list_run(fs, path).map(&Listing::holds_a_run);
}

Result<std::vector<Path>> foreign_steps(FileSystem& fs, const Path& path) {
  std::vector<Path> paths;
  if (CKPT_TRY(fs.entry(path)) != Entry::folder) return paths;
  for (const foreign::ForeignStep& step : CKPT_TRY(foreign::list_foreign_steps(fs, path))) paths.push_back(step.path);
  return paths;
}

Opened open_latest(FileSystem& fs, const Path& folder, const OpenOptions& options) {
  Survey survey = CKPT_TRY(options.wanted ? survey_wanted(fs, folder, *options.wanted, verifier_of(options))
                                          : find_latest(fs, folder, verifier_of(options)));
  if (options.on_skip) {
    for (const Skipped& skipped : survey.skipped) options.on_skip(skipped);
  }
  return std::move(survey.chosen->reader);
}

Result<std::vector<std::unique_ptr<Source>>> open_last_steps(FileSystem& fs, const Path& folder, std::uint64_t count,
                                                             const OpenOptions& options) {
  std::vector<std::unique_ptr<Source>> found;
  StepOpeners steps = CKPT_TRY(list_steps(fs, folder, options));
  if (steps.empty())
    return at(folder.native(), fail(Code::NoUsableStep, "this is no run's folder with steps. Name each checkpoint."));
  for (; !steps.empty() && found.size() < count; steps.pop_back()) {
    Opened source = steps.back().second();
    if (source) {
      found.push_back(std::move(*source));
    } else if (fault_of(source.error().code) != Fault::rejected) {
      return Failure(source.error());
    } else if (options.on_skip) {
      options.on_skip({steps.back().first, source.error()});
    }
  }
  if (found.size() < count) {
    return at(folder.native(),
              fail(Code::NoUsableStep, "{} steps of a run are asked for, and this has {} that are usable.", count,
                   found.size()));
  }
  std::ranges::reverse(found);
  return found;
}

Opened open_source(FileSystem& fs, const Path& path, const OpenOptions& options) {
  return open_any(fs, path, options, false);
}

Opened open_verified(FileSystem& fs, const Path& path, const OpenOptions& options) {
  return open_any(fs, path, options, true);
}

Opened open_together(Ranks& ranks, FileSystem& fs, const Path& path, OpenOptions options, bool verify) {
  JointReading reading(ranks, path, options.check, options.work);
  if (!ranks.leads()) return reading.follow([&](const Path& named) { return open_one(fs, named, options); });
  options.reading = &reading;
  Opened source = open_any(fs, path, options, verify);
  CKPT_TRY(reading.conclude(source ? Result<const Source*>(source->get()) : Failure(source.error())));
  return source;
}

}  // namespace ckpt
