// The library's Run, which translates for the manager.
#include <atomic>
#include <cmath>

#include "format/base/json.h"
#include "format/base/json_value.h"
#include "format/base/value_access.h"
#include "format/io/signals.h"
#include "tools/api/caller.h"
#include "tools/api/loading.h"
#include "tools/api/saving.h"
#include "verify/handle.h"

namespace ckpt {
namespace {

std::optional<Error> why_unhealthy(const std::optional<Saved>& saved) {
  return saved ? saved->unhealthy : std::nullopt;
}

Result<SavePolicy> policy_of(const RunSettings& settings) {
  for (const int number : settings.stop_on) {
    if (!SignalCount::can_count(number)) return fail(Code::BadUsage, "signal {} cannot be a request to stop.", number);
  }
  SavePolicy policy =
      CKPT_TRY(make_policy({settings.keep, settings.keep_every, settings.keep_best, settings.best, settings.maximize},
                           settings.save_every.empty() ? "0" : settings.save_every));
  policy.spare_bytes = settings.save_buffer;
  return policy;
}

}  // namespace

struct Run::Impl {
  Impl(const Path& folder, const RunSettings& settings, const SavePolicy& policy)
      : ranks(settings.ranks), handle(open(folder, settings, policy)), signals(settings.stop_on) {}
  Impl(const Impl&) = delete;

  ~Impl() {
    const bool failed = std::uncaught_exceptions() > exceptions_before;
    std::ignore = handle.use([&](RunManager& run) {
      run.end(is_to_stop(), failed ? "an exception ended the program's use of the run." : "");
      return Status();
    });
    handle.close();
  }

  std::unique_ptr<RunManager> open(const Path& folder, const RunSettings& settings, const SavePolicy& policy) {
    const auto on_event = [settings](const Event& event) {
      if (event.is_warning()) warn(settings.on_warning, event.message);
      if (!settings.on_event) return;
      const Value line = parse_json(event.json(), kEventsName).value_or(Value());
      const Status heard = guarded("on_event", [&] { settings.on_event(line); });
      if (!heard) warn(settings.on_warning, heard.error().message);
    };
    std::unique_ptr<RunManager> run =
        or_throw(RunManager::open(any_file_system(), folder, on_event, ranks, settings.mirror));
    run->set_policy(policy);
    return run;
  }

  [[nodiscard]] bool is_to_stop() const { return requested || signals.any(); }

  Result<Shard> shard(const RunManager& run, const Contents& contents) {
    return shard_of(ranks, sharding, contents, run.folder().path());
  }

  CallerRanks ranks;
  Sharding sharding;
  RunHandle handle;
  SignalCount signals;
  std::atomic<bool> requested = false;
  int exceptions_before = std::uncaught_exceptions();
};

Run::Run(const std::filesystem::path& folder, std::uint64_t keep, const OnWarning& on_warning)
    : Run(folder, RunSettings{.keep = keep, .on_warning = on_warning}) {}

Run::Run(const std::filesystem::path& folder, const RunSettings& settings)
    : impl_(std::make_unique<Impl>(folder, settings, or_throw(policy_of(settings)))) {}

Run::Run(Run&&) noexcept = default;
Run& Run::operator=(Run&&) noexcept = default;
Run::~Run() = default;

std::optional<Run::Resumed> Run::resume(std::span<const Tensor> tensors, std::optional<std::uint64_t> step) {
  return or_throw(impl_->handle.use([&](RunManager& run) -> Result<std::optional<Resumed>> {
    CKPT_TRY(check_same(run.ranks(), step ? std::to_string(*step) : "", ranks_differ_in("the step to resume from")));
    const Survey survey = CKPT_TRY(run.survey({}, step ? std::optional(Wanted{step}) : std::nullopt));
    if (const Source* file = survey.chosen ? survey.chosen->reader.get() : nullptr) {
      const Targets targets = CKPT_TRY(find_targets(run.ranks(), *file, tensors, Surplus::nothing));
      CKPT_TRY(agree(run.ranks(), fill(*file, targets)));
    }
    CKPT_TRY(run.resume(survey, {}));
    if (!survey.chosen) return std::nullopt;
    const Catalog& catalog = survey.chosen->reader->catalog();
    Resumed resumed{survey.chosen->step, catalog.manifest().metadata, {}, stored_optimizers(catalog)};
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
  or_throw(impl_->handle.use([&](RunManager& run) -> Status {
    if (!run.has_resumed()) return fail(Code::BadUsage, "call resume() before log().");
    run.folder().log(json_line(line));
    return {};
  }));
}

bool Run::due(std::uint64_t step) {
  return or_throw(impl_->handle.use([&](RunManager& run) { return run.due(step, impl_->is_to_stop()); }));
}

bool Run::stop_requested() const {
  if (impl_->ranks.size() == 1) return impl_->is_to_stop();
  std::uint64_t any = impl_->is_to_stop() ? 1 : 0;
  or_throw(impl_->handle.use([&](RunManager& run) { return all_reduce_max(run.ranks(), {&any, 1}); }));
  if (any != 0) impl_->requested = true;  // so that the leader records how the run has ended
  return any != 0;
}

void Run::request_stop() { impl_->requested = true; }

std::optional<Error> Run::save(std::uint64_t step, std::span<const Tensor> tensors, const Value& metadata,
                               const std::vector<OptimizerSettings>& optimizers) {
  return or_throw(impl_->handle.use([&](RunManager& run) -> Result<std::optional<Error>> {
    return run.save(CKPT_TRY(impl_->shard(run, {tensors, metadata, optimizers, step})), {}).map(why_unhealthy);
  }));
}

std::optional<Error> Run::start_save(std::uint64_t step, std::span<const Tensor> tensors, const Value& metadata,
                                     const std::vector<OptimizerSettings>& optimizers) {
  return or_throw(impl_->handle.use([&](RunManager& run) -> Result<std::optional<Error>> {
    return run.start(CKPT_TRY(impl_->shard(run, {tensors, metadata, optimizers, step}))).map(why_unhealthy);
  }));
}

void Run::release() {
  or_throw(impl_->handle.use([](RunManager& run) {
    run.release();
    return Status();
  }));
}

std::optional<Error> Run::wait() {
  return or_throw(impl_->handle.use([](RunManager& run) { return run.settle().map(why_unhealthy); }));
}

}  // namespace ckpt
