#include "tools/api/ckpt.h"

#include <cmath>
#include <cstdio>

#include "format/base/json.h"
#include "format/base/json_value.h"
#include "format/base/value_access.h"
#include "format/io/signals.h"
#include "format/open.h"
#include "tools/api/binding.h"
#include "verify/handle.h"
#include "verify/health.h"
#include "verify/save.h"

namespace ckpt {
namespace {

template <class T>
T or_throw(Result<T> result) {
  if (!result) throw Exception(std::move(result.error()));
  return detail::unwrap(std::move(result));
}

void warn(const OnWarning& on_warning, const std::string& message) {
  on_warning ? on_warning(message) : static_cast<void>(std::fputs(("ckpt: " + message + '\n').c_str(), stderr));
}

Value load_tensors(const Path& path, std::span<const Tensor> tensors, const OnWarning& on_warning,
                   bool verifies_first) {
  const OpenOptions options{.check = check_health,
                            .on_skip = [&](const Skipped& step) { warn(on_warning, step.text()); }};
  const std::unique_ptr<Source> source =
      or_throw((verifies_first ? open_verified : open_source)(any_file_system(), path, options));
  const FieldSpans spans = or_throw(match_fields(*source, tensors, false));
  if (!verifies_first) or_throw(Examination{source->check_rest({})}.verdict());
  or_throw(fill(*source, spans, tensors));
  return source->catalog().manifest().metadata;
}

std::optional<Error> why_unhealthy(const std::optional<Saved>& saved) {
  return saved ? saved->unhealthy : std::nullopt;
}

Result<SavePolicy> policy_of(const RunSettings& settings) {
  for (const int number : settings.stop_on) {
    if (!SignalCount::can_count(number)) return fail(Code::BadUsage, "signal {} cannot be a request to stop.", number);
  }
  return make_policy({settings.keep, settings.keep_every, settings.keep_best, settings.best, settings.maximize},
                     settings.save_every.empty() ? "0" : settings.save_every);
}

}  // namespace

std::optional<Error> save(const std::filesystem::path& path, std::span<const Tensor> tensors, const Value& metadata,
                          const SaveOptions& options) {
  const std::unique_ptr<Source> source = or_throw(source_of(tensors, std::nullopt, metadata));
  return or_throw(save_checkpoint(any_file_system(), path, *source, options.allow_unhealthy, {}));
}

Value load(const std::filesystem::path& path, std::span<const Tensor> tensors, const OnWarning& on_warning) {
  return load_tensors(path, tensors, on_warning, true);
}

Value load_in_one_pass(const std::filesystem::path& path, std::span<const Tensor> tensors,
                       const OnWarning& on_warning) {
  return load_tensors(path, tensors, on_warning, false);
}

struct Run::Impl : RunHandle {
  Impl(std::unique_ptr<RunManager> run, const std::vector<int>& stop_on) : RunHandle(std::move(run)), stop(stop_on) {}
  Impl(const Impl&) = delete;

  ~Impl() {
    const bool failed = std::uncaught_exceptions() > exceptions_before;
    std::ignore = use([&](RunManager& run) {
      run.end(stop.any(), failed ? "an exception ended the program's use of the run." : "");
      return Status();
    });
    close();
  }

  SignalCount stop;
  int exceptions_before = std::uncaught_exceptions();
};

Run::Run(const std::filesystem::path& folder, std::uint64_t keep, const OnWarning& on_warning)
    : Run(folder, RunSettings{.keep = keep, .on_warning = on_warning}) {}

Run::Run(const std::filesystem::path& folder, const RunSettings& settings) {
  const SavePolicy policy = or_throw(policy_of(settings));
  const auto on_event = [settings](const Event& event) {
    if (event.is_warning()) warn(settings.on_warning, event.message);
    if (settings.on_event) settings.on_event(parse_json(event.json(), kEventsName).value_or(Value()));
  };
  std::unique_ptr<RunManager> run =
      or_throw(RunManager::open(any_file_system(), folder, on_event, Ranks::alone(), settings.mirror));
  run->set_policy(policy);
  impl_ = std::make_unique<Impl>(std::move(run), settings.stop_on);
}

Run::Run(Run&&) noexcept = default;
Run& Run::operator=(Run&&) noexcept = default;
Run::~Run() = default;

std::optional<Run::Resumed> Run::resume(std::span<const Tensor> tensors, std::optional<std::uint64_t> step) {
  return or_throw(impl_->use([&](RunManager& run) -> Result<std::optional<Resumed>> {
    const Survey survey = CKPT_TRY(run.survey({}, step ? std::optional(Wanted{step}) : std::nullopt));
    if (const Source* file = survey.chosen ? survey.chosen->reader.get() : nullptr) {
      const FieldSpans spans = CKPT_TRY(match_fields(*file, tensors, true));
      CKPT_TRY(fill(*file, spans, tensors));
    }
    CKPT_TRY(run.resume(survey, {}));
    if (!survey.chosen) return std::nullopt;
    Resumed resumed{survey.chosen->step, survey.chosen->reader->catalog().manifest().metadata};
    for (const Skipped& skipped : survey.skipped) resumed.skipped.push_back(skipped.why);
    return resumed;
  }));
}

void Run::log(std::uint64_t step, const Value::Map& values) {
  Json line{{"step", step}};
  for (const Value::Pair& pair : values) {
    const std::optional<double> number = pair.value.number();
    line.emplace(key_text(pair.key), number && !std::isfinite(*number) ? Json() : plain_json(pair.value));
  }
  or_throw(impl_->use([&](RunManager& run) -> Status {
    if (!run.has_resumed()) return fail(Code::BadUsage, "call resume() before log().");
    run.folder().log(json_line(line));
    return {};
  }));
}

bool Run::due(std::uint64_t step) {
  return or_throw(impl_->use([&](RunManager& run) { return run.due(step, stop_requested()); }));
}

bool Run::stop_requested() const { return impl_->stop.any(); }

std::optional<Error> Run::save(std::uint64_t step, std::span<const Tensor> tensors, const Value& metadata) {
  return or_throw(impl_->use([&](RunManager& run) -> Result<std::optional<Error>> {
    return run.save(*CKPT_TRY(source_of(tensors, step, metadata)), {}).map(why_unhealthy);
  }));
}

std::optional<Error> Run::start_save(std::uint64_t step, std::span<const Tensor> tensors, const Value& metadata) {
  return or_throw(impl_->use([&](RunManager& run) -> Result<std::optional<Error>> {
    return run.start(CKPT_TRY(source_of(tensors, step, metadata))).map(why_unhealthy);
  }));
}

void Run::release() {
  or_throw(impl_->use([](RunManager& run) {
    run.release();
    return Status();
  }));
}

std::optional<Error> Run::wait() {
  return or_throw(impl_->use([](RunManager& run) { return run.settle().map(why_unhealthy); }));
}

}  // namespace ckpt
