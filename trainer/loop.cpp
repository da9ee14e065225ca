#include "trainer/loop.h"

#include <chrono>
#include <cmath>

#include "format/json.h"
#include "format/run/background.h"
#include "trainer/kernels/adamw.h"
#include "trainer/kernels/parallel.h"
#include "trainer/sampler.h"

namespace ckpt {
namespace {

using Clock = std::chrono::steady_clock;

bool due(std::uint64_t step, std::uint64_t interval) { return interval != 0 && step % interval == 0; }

// The shortest digits that give the float back. JSON has no NaN.
std::string json_number(float number) { return std::isfinite(number) ? fmt::format("{}", number) : "null"; }

class Loop {
 public:
  Loop(Training& training, Observer& observer)
      : t_(training),
        observer_(observer),
        saver_(*training.run, parse_size(training.flags.save_buffer), training.work.threads) {
    if (training.resumed) committed_ = step();
  }

  Status run(const std::function<bool()>& should_stop) {
    if (!t_.resumed && step() == 0) CKPT_TRY(validate());
    last_update_ = Clock::now();
    Status ending;
    while (step() < t_.flags.steps && !should_stop()) {
      // A failed update has changed nothing, so the step before it can still be saved.
      if (ending = update(); !ending) break;
      CKPT_TRY(validate());
      sample();
      const bool saves = due(step(), t_.flags.save_every) && step() < t_.flags.steps;
      CKPT_TRY(collect_save(saves ? BackgroundSaver::kForever : std::chrono::milliseconds(0)));
      if (saves && committed_ != step()) saver_.start(CKPT_TRY(t_.source()));
    }
    CKPT_TRY(collect_save(BackgroundSaver::kForever));
    if (committed_ != step()) CKPT_TRY(save_now());
    return ending;
  }

 private:
  [[nodiscard]] std::uint64_t step() const { return t_.progress.step; }

  Status update() {
    const Batch batch = CKPT_TRY(t_.train.read());
    const float loss = t_.model.loss_and_gradients(batch.inputs, batch.targets);
    const float norm = t_.model.gradient_norm();
    if (!std::isfinite(loss) || !std::isfinite(norm)) return diverged(loss, norm);

    saver_.release();
    kernels::with_team([this] { apply_gradients(); });
    ++t_.progress.step;
    t_.train.seek(++t_.progress.batches);

    const Clock::time_point now = Clock::now();
    const std::chrono::duration<double, std::milli> elapsed = now - std::exchange(last_update_, now);
    t_.run->log(fmt::format(R"({{"step":{},"loss":{},"lr":{},"grad_norm":{},"ms":{:.3f}}})", step(), loss, t_.flags.lr,
                            norm, elapsed.count()));
    observer_.updated({step(), loss, norm, elapsed.count()});
    return {};
  }

  void apply_gradients() {
    const TrainFlags& flags = t_.flags;
    for (std::size_t index = 0; index < t_.state.plan().size(); ++index) {
      const Storage& storage = t_.state.plan()[index];
      if (storage.role != Role::trainable) continue;
      adamw_update({++t_.progress.storage_steps[index], flags.lr, flags.beta1, flags.beta2, flags.eps,
                    decays(storage) ? flags.weight_decay : 0},
                   t_.state.floats(index), t_.state.floats(index, FieldKind::first_moment),
                   t_.state.floats(index, FieldKind::second_moment), t_.model.gradient(index));
    }
  }

  Failure diverged(float loss, float norm) {
    return at(
        t_.run->path().native(),
        fail(Code::Diverged,
             "update {} has a loss of {} and a gradient norm of {}, so it was not made; step {} is saved. Go back "
             "with `ckpt rollback`, and on with a lower --lr and --allow-change.",
             step() + 1, loss, norm, step()));
  }

  Status validate() {
    if (!t_.val || !due(step(), t_.flags.val_every)) return {};
    double sum = 0;
    for (std::uint64_t index = 0; index < t_.flags.val_batches; ++index) {
      t_.val->seek(index);
      const Batch batch = CKPT_TRY(t_.val->read());
      sum += t_.model.loss(batch.inputs, batch.targets);
    }
    const auto loss = static_cast<float>(sum / static_cast<double>(t_.flags.val_batches));
    t_.run->log(fmt::format(R"({{"step":{},"val_loss":{}}})", step(), json_number(loss)));
    observer_.validated(step(), loss);
    return {};
  }

  void sample() {
    if (!due(step(), t_.flags.sample_every)) return;
    const std::string text =
        sample_text(t_.model, t_.config.context, t_.vocabulary, t_.flags.sample_tokens, t_.progress.sampler);
    t_.run->log(json_line({{"step", step()}, {"sample", text}}));
    observer_.sampled(step(), text);
  }

  Status save_now() {
    const std::unique_ptr<Source> source = CKPT_TRY(t_.source());
    Result<Written> written = t_.run->commit(*source, t_.work);
    if (written) return accept(step(), *written);
    written.error().message += say(" Step {} is not saved; {}.", step(),
                                   committed_ ? say("the run will resume from step {}", *committed_) : "no step is");
    return Failure(std::move(written.error()));
  }

  // The state of a background save that failed is gone, so the present one is saved in its place.
  Status collect_save(std::chrono::milliseconds patience) {
    const std::optional<BackgroundSaver::Outcome> outcome = saver_.collect(patience);
    if (!outcome) return {};
    if (outcome->written) return accept(outcome->step, *outcome->written);
    const Error& error = outcome->written.error();
    t_.run->record({"save_failed", outcome->step,
                    say("Saving step {} failed, so step {} is saved now: ", outcome->step, step()) + describe(error),
                    error.code});
    return save_now();
  }

  Status accept(std::uint64_t saved, const Written& written) {
    committed_ = saved;
    observer_.committed(saved);
    if (!written.unhealthy) return {};
    Error error = *written.unhealthy;
    error.path = t_.run->path() / step_file_name(saved);
    error.message += " The step is marked unhealthy, and a resume passes over it.";
    return Failure(std::move(error));
  }

  Training& t_;
  Observer& observer_;
  BackgroundSaver saver_;
  std::optional<std::uint64_t> committed_;
  Clock::time_point last_update_;
};

}  // namespace

Status train(Training& training, Observer& observer, const std::function<bool()>& should_stop) {
  Status ending = Loop(training, observer).run(should_stop);
  if (!ending) training.run->record({"failed", training.progress.step, describe(ending.error()), ending.error().code});
  return ending;
}

}  // namespace ckpt
