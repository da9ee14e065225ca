#include <atomic>
#include <csignal>

#include "tools/cli/command.h"
#include "tools/cli/progress.h"

namespace ckpt::cli {
namespace {

std::atomic<int> stop_signal = 0;

void catch_stop_signals() {
  struct sigaction action {};
  action.sa_handler = [](int number) {
    int none = 0;
    stop_signal.compare_exchange_strong(none, number);
  };
  action.sa_flags = SA_RESTART;
  for (const int number : {SIGTERM, SIGINT, SIGUSR1}) sigaction(number, &action, nullptr);
}

std::string help_with_default(const Flag& flag) {
  const Value value = flag_value(flag, TrainFlags());
  return value.number().value_or(0) != 0 ? say("{} ({})", flag.help, flag_text(value)) : flag.help;
}

class TrainCommand final : public Command {
 public:
  [[nodiscard]] Help help() const override {
    return {"train", "Train a GPT-2, or go on with the run in --out",
            "  ckpt train --out run --train book.txt --steps 2000 --sample-every 500\n"
            "  ckpt train --out run                  # go on, with the flags of run/run.json\n"
            "  ckpt train --out run --steps 3000     # extend a finished run\n"
            "  ckpt train --out tuned --init model.bin --train 'data/train_*.bin' --val data/val.bin --batch 4\n\n"
            "SIGTERM, SIGINT and SIGUSR1 save and stop. After any kill the same command goes on, to the same bytes."};
  }

  std::vector<Argument> arguments() override {
    std::vector<Argument> list{option("--out", "RUN", out_, "The run folder"),
                               flag("--allow-change", request_.allow_change,
                                    "Resume although the data, the batch or the optimizer's options differ")};
    list.front().required = true;
    for (const Flag& each : all_flags()) {
      if (*each.group == '\0') continue;
      list.push_back({.name = std::string("--") + each.name,
                      .help = help_with_default(each),
                      .take = [this, &each](const std::string& text) { return add_typed(request_.given, each, text); },
                      .value_name = each.value_name,
                      .many = std::string_view(each.value_name) == "GLOB",
                      .group = each.group});
    }
    return list;
  }

  Result<int> run() override {
    if (out_.empty()) return fail(Code::BadUsage, "--out needs a folder's name.");
    request_.out = out_;
    request_.poll = [] { return stop_signal != 0 ? fail(Code::Cancelled, "stopped by a signal.") : Status(); };
    catch_stop_signals();
    ProgressView view;
    Result<Training> prepared =
        prepare_training(posix_file_system(), request_, [&](const Event& event) { view.event(event); });
    if (!prepared && prepared.error().code == Code::Cancelled) return 128 + stop_signal;
    Training training = CKPT_TRY(std::move(prepared));
    if (training.resumed && training.progress.step >= training.flags.steps) {
      view.line(say("The run is finished, at step {}. A larger --steps extends it.", training.progress.step));
      return 0;
    }
    view.begin(training);
    CKPT_TRY(train(training, view, [] { return stop_signal != 0; }));
    const std::uint64_t step = training.progress.step;
    if (step == training.flags.steps) {
      view.line(say("Finished: {}", (request_.out / step_file_name(step)).native()));
      return 0;
    }
    training.run->record(
        {"stopped", step, say("Stopped by signal {} at step {}. The same command goes on.", stop_signal.load(), step)});
    return 128 + stop_signal;
  }

 private:
  std::string out_;
  TrainRequest request_;
};

}  // namespace

std::unique_ptr<Command> train_command() { return std::make_unique<TrainCommand>(); }

}  // namespace ckpt::cli
