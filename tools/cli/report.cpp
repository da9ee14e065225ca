#include "format/base/json.h"
#include "format/io/files.h"
#include "format/run/ownership.h"
#include "tools/cli/command.h"
#include "tools/cli/output.h"
#include "tools/report/page.h"

namespace ckpt::cli {
namespace {

class ReportCommand final : public Command {
 public:
  [[nodiscard]] Help help() const override {
    return {"report", "Write one self-contained HTML page about a run or a checkpoint",
            "  ckpt report run -o run.html\n"
            "  ckpt report checkpoint-500 -o checkpoint.html"};
  }

  std::vector<Argument> arguments() override {
    return {positional("PATH", path_, "A checkpoint or a run folder"),
            required(option("-o,--output", "FILE", output_, "The page to write")),
            flag("--json", json_, "Print the page's path and the verdicts as JSON"), threads_option(threads_)};
  }

  Result<int> run() override {
    FileSystem& fs = any_file_system();
    CKPT_TRY(check_output(fs));
    CKPT_TRY(prepare_destination(fs, output_));
    const report::Findings findings = CKPT_TRY(report::gather(fs, path_, open_options(threads_)));
    CKPT_TRY(write_atomically(fs, output_, report::render(findings)));
    Json verdicts = Json::array();
    for (const report::StepFindings& step : findings.steps) verdicts.push_back(Json::parse(report_json(step.report)));
    Json result{{"path", output_}, {"steps", std::move(verdicts)}};
    result.update(findings.diagnosis);
    print(json_ ? json_line(result) : say("Wrote {}", output_));
    return 0;
  }

 private:
  // A slip of the fingers must not cost a checkpoint.
  Status check_output(FileSystem& fs) const {
    if (CKPT_TRY(fs.entry(output_)) == Entry::none) return {};
    const std::unique_ptr<File> file = CKPT_TRY(fs.open(output_, Access::read));
    const std::string start = CKPT_TRY(read_start(*file, report::kPageStart.size()));
    if (start.empty() || start == report::kPageStart) return {};
    return at(output_, fail(Code::AlreadyExists, "this exists, and is not a page. Choose another name."));
  }

  std::string path_;
  std::string output_;
  bool json_ = false;
  unsigned threads_ = available_threads();
};

}  // namespace

std::unique_ptr<Command> report_command() { return std::make_unique<ReportCommand>(); }

}  // namespace ckpt::cli
