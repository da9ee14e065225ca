#include "tools/cli/command.h"
#include "tools/cli/output.h"
#include "tools/why/diagnosis.h"

namespace ckpt::cli {
namespace {

class WhyCommand final : public Command {
 public:
  [[nodiscard]] Help help() const override {
    return {"why", "Say when a run went wrong, where, by what evidence, and which step to go back to",
            "  ckpt why run\n"
            "  ckpt rollback run \"$(ckpt why run --json | jq .resume_from)\""};
  }

  std::vector<Argument> arguments() override {
    return {positional("RUN", path_, "A run folder in any format, a folder of checkpoint files, or one checkpoint"),
            flag("--json", json_, "Print the findings as JSON"), threads_option(threads_)};
  }

  Result<int> run() override {
    const why::History history = CKPT_TRY(why::read_history(any_file_system(), path_, open_options(threads_)));
    if (const Report& only = history.reports.front();
        history.reports.size() == 1 && only.path == path_ && only.format.empty() && history.loss.empty()) {
      return Failure(only.problems.front());
    }
    const why::Diagnosis diagnosis = why::diagnose(history);
    // What could not be looked at is not a clean bill.
    for (const Report& report : history.reports) {
      const bool unread = report.format.empty() && report.integrity != Integrity::damaged && !report.ok();
      if (!unread && report.exit_code() != static_cast<int>(Fault::system)) continue;
      if (history.snapshots.empty() && history.loss.empty() && diagnosis.findings.empty())
        return Failure(report.problems.front());
      remark(describe(report.problems.front()));
    }
    if (history.loss.empty()) remark("No loss was found in a log, so only the steps have been looked at.");
    if (json_) {
      Json result{{"path", path_}};
      result.update(why::diagnosis_json(history, diagnosis));
      print(json_line(result));
    } else {
      for (const why::Finding& one : diagnosis.findings)
        print(say("step {}, {}: ", one.step, why::kind_name(one.kind)) + one.message);
      print(why::conclusion(history, diagnosis));
    }
    const bool has_names =
        std::ranges::any_of(diagnosis.findings, [](const why::Finding& one) { return !one.name.empty(); });
    if (has_names && !history.snapshots.empty() && !history.snapshots.back().note.empty())
      remark(history.snapshots.back().note);
    return diagnosis.findings.empty() ? 0 : static_cast<int>(Fault::rejected);
  }

 private:
  std::string path_;
  bool json_ = false;
  unsigned threads_ = available_threads();
};

}  // namespace

std::unique_ptr<Command> why_command() { return std::make_unique<WhyCommand>(); }

}  // namespace ckpt::cli
