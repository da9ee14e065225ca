#include <csignal>
#include <set>

#include "tools/cli/command.h"
#include "tools/cli/output.h"
#include "tools/cli/progress.h"
#include "trainer/train/config_file.h"
#include "trainer/train/mpi.h"

namespace ckpt::cli {
namespace {

// The result cancels the long reads before the first update.
std::function<Status()> catch_stop_signals() {
  catch_signal(SIGUSR1);
  // The terminal has closed, or the reader of the output has gone, as `tee` does at Ctrl-C. nohup's choice stands.
  for (const int number : {SIGHUP, SIGPIPE}) {
    if (std::signal(number, SIG_IGN) != SIG_IGN) catch_signal(number);
  }
  return until_signal(1).poll;
}

std::string help_with_default(const Flag& flag) {
  const Value value = flag_value(flag, TrainFlags());
  if (const auto* text = value.as<std::string>(); text != nullptr && !text->empty())
    return say("{} ({})", flag.help, *text);
  return value.number().value_or(0) != 0 ? say("{} ({})", flag.help, flag_text(value)) : flag.help;
}

bool takes_many(const Flag& flag) {
  return std::holds_alternative<std::vector<std::string> TrainFlags::*>(flag.member);
}

// What the command line has given stays.
Status add_config(const std::string& path, TrainRequest& request) {
  const std::string text = CKPT_TRY(read_whole(any_file_system(), path, kMaxConfigBytes));
  FlagValues values;
  std::set<std::string> seen;
  for (const ConfigEntry& entry : CKPT_TRY(parse_config(text))) {
    const Flag* const flag = find_flag(entry.name);
    if (flag == nullptr && entry.name != "out" && entry.name != "mirror") {
      return fail(Code::BadUsage, "\"{}\" is not a flag that a file can give. See `ckpt train --help`.", entry.name);
    }
    if ((flag == nullptr || !takes_many(*flag)) && (!seen.insert(entry.name).second || entry.values.size() > 1)) {
      return fail(Code::BadUsage, "--{} is given twice.", entry.name);
    }
    for (const std::string& value : entry.values) {
      if (value.empty()) return fail(Code::BadUsage, "--{} has no value.", entry.name);
      if (Path& place = entry.name == "out" ? request.out : request.mirror; flag == nullptr && place.empty())
        place = value;
      if (flag != nullptr && *flag->group != '\0') CKPT_TRY(add_typed(values, *flag, value));
    }
  }
  drop_superseded(request.given, values);
  request.given.merge(values);
  return {};
}

class TrainCommand final : public Command {
 public:
  [[nodiscard]] Help help() const override {
    return {"train", "Train or fine-tune a GPT-2, a Llama or a Qwen, or go on with the run in --out",
            "  ckpt train --out run --train book.txt --steps 2000 --sample-every 500\n"
            "  ckpt train --out run                  # go on, with the flags of run/run.json\n"
            "  ckpt train --out run --steps 3000     # extend a finished run\n"
            "  ckpt train --out tuned --init gpt2/ --train book.txt --batch 4 --lr 5e-5 --warmup 10 --schedule cosine\n"
            "  mpirun -n 4 ckpt train --out run --config recipe.txt --accumulate 8\n\n"
            "A switch that --config or run.json has on is turned off like this: --recompute=false\n"
            "SIGTERM, SIGINT and SIGUSR1 save and stop. After any kill the same command goes on, to the same bytes."};
  }

  std::vector<Argument> arguments() override {
    std::vector<Argument> list{
        option("--out", "RUN", out_, "The run folder, or s3://BUCKET/PREFIX"),
        option("--mirror", "PATH", mirror_,
               "A second such place, which gets each step in the background; give it at every start"),
        option("--config", "FILE", config_, "Further flags, as JSON or as lines of `name = value`"),
        flag("--allow-change", request_.allow_change, "Resume although the data, the batch or the recipe differ")};
    for (const Flag& each : all_flags()) {
      if (*each.group == '\0') continue;
      const auto take = [this, &each](const std::string& text) { return add_typed(request_.given, each, text); };
      list.push_back({.name = std::string("--") + each.name,
                      .help = help_with_default(each),
                      .take = take,
                      .value_name = each.value_name,
                      .many = takes_many(each),
                      .may_be_off = *each.value_name == '\0',
                      .group = each.group});
    }
    return list;
  }

  // All ranks end alike, and the leader speaks for them unless they have lost it. It does so before they part, since
  // mpirun ends the job as soon as one exits with an error.
  Result<int> run() override {
    request_.poll = catch_stop_signals();
    const std::unique_ptr<Ranks> ranks = CKPT_TRY(join_ranks());
    Result<int> outcome = run_on(*ranks);
    if (outcome || ranks->size() == 1) return outcome;
    if (ranks->leads() || !ranks->connected() || !ranks->background().connected()) remark(describe(outcome.error()));
    return static_cast<int>(fault_of(outcome.error().code));
  }

 private:
  Status complete_request() {
    request_.out = out_;
    request_.mirror = mirror_;
    if (!config_.empty()) CKPT_TRY(at(config_, add_config(config_, request_)));
    if (request_.out.empty())
      return fail(Code::BadUsage, "--out is needed: the run's folder. See `ckpt train --help`.");
    return {};
  }

  Result<int> run_on(Ranks& ranks) {
    CKPT_TRY(agree(ranks, complete_request()));
    ProgressView view;
    Result<Training> prepared =
        prepare_training(ranks, any_file_system(), request_, [&](const Event& event) { view.event(event); });
    if (!prepared && prepared.error().code == Code::Cancelled)
      return 128 + (caught_signal() != 0 ? caught_signal() : SIGTERM);
    Training training = CKPT_TRY(std::move(prepared));
    const std::uint64_t& step = training.progress.step;
    if (training.resumed && step >= training.flags.steps && !training.lacks_validation) {
      training.run->end(false);
      if (ranks.leads()) view.line(say("The run is finished, at step {}. A larger --steps extends it.", step));
      return 0;
    }
    Observer nobody;
    if (ranks.leads()) view.begin(training);
    const Interruptible never({});  // a signal now asks for a save
    const int signal = CKPT_TRY(train(training, ranks.leads() ? view : nobody, caught_signal));
    const Interruptible wait_for_the_mirror(until_next_ctrl_c());
    if (signal != 0) {
      training.run->await_mirror();
      training.folder().record(
          {"stopped", step, say("Stopped by signal {} at step {}. The same command goes on.", signal, step)});
      return 128 + signal;
    }
    if (!ranks.leads()) return 0;
    training.run->end(false);
    if (const std::optional<StepRecord> best = training.folder().index().best();
        best && training.flags.keep_best != 0) {
      view.line(say("Best: {}, with a validation loss of {:.4f}", (request_.out / step_file_name(best->step)).native(),
                    best->score.value_or(0)));
    }
    view.line(say("Finished: {}", (request_.out / step_file_name(step)).native()));
    return 0;
  }

  std::string out_, mirror_, config_;
  TrainRequest request_;
};

}  // namespace

std::unique_ptr<Command> train_command() { return std::make_unique<TrainCommand>(); }

}  // namespace ckpt::cli
