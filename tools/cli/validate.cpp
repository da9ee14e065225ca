#include "verify/validate.h"

#include <algorithm>

#include "tools/cli/command.h"
#include "tools/cli/output.h"

namespace ckpt::cli {
namespace {

void print_findings(const std::string& path, const std::vector<Error>& findings, std::string_view label) {
  constexpr std::size_t kMostShown = 20;
  for (std::size_t index = 0; index < std::min(findings.size(), kMostShown); ++index) {
    print(std::string(label) + describe(at(path, Failure(findings[index])).value()));
  }
  if (findings.size() > kMostShown) print(say("... and {} more; --json lists all.", findings.size() - kMostShown));
}

void print_report(const Report& report, bool strict) {
  if (report.ok() && !report.format.empty()) {
    print(say("{}: ok: {}, healthy ({} fields, {})", report.path,
              report.integrity == Integrity::verified ? "verified" : "unchecked, since it has no checksums",
              with_commas(report.fields), human_bytes(report.payload_bytes)));
  }
  print_findings(report.path, report.problems, "");
  if (!strict) print_findings(report.path, report.warnings, "Warning: ");
  const auto in_one_field = [](const Error& problem) {
    return problem.code == Code::DigestMismatch && !problem.field.empty();
  };
  if (!report.ok() && report.checksummed && std::ranges::all_of(report.problems, in_one_field)) {
    print(say("The other {} fields are intact.", with_commas(report.fields - report.problems.size())));
  }
}

class ValidateCommand final : public Command {
 public:
  [[nodiscard]] Help help() const override {
    return {"validate", "Check structure, digests and health; of a run folder, every step",
            "  ckpt validate model.ckpt\n"
            "  ckpt validate run --json"};
  }

  std::vector<Argument> arguments() override {
    return {positionals("PATH", paths_, "Checkpoints or run folders"),
            flag("--json", json_, "Print a line of JSON for each checkpoint"),
            flag("--strict", strict_, "Fail at a warning too"), threads_option(threads_)};
  }

  Result<int> run() override {
    int exit_code = 0;
    for (const std::string& path : paths_) {
      std::optional<std::uint64_t> usable;  // a run's reports come oldest first
      bool blocked = false;                 // by a newer step that cannot be read
      int worst = 0;
      CKPT_TRY(validate_path(any_file_system(), path, open_options(threads_), [&](Report report) {
        if (report.ok()) usable = report.step;
        blocked = !report.ok() && (blocked || report.exit_code() == static_cast<int>(Fault::system));
        // A resume does not mind warnings, so it is judged before they count.
        if (strict_) report.problems.insert(report.problems.end(), report.warnings.begin(), report.warnings.end());
        json_ ? print(report_json(report)) : print_report(report, strict_);
        worst = std::max(worst, report.exit_code());
      }));
      if (!json_ && worst != 0 && usable && !blocked) {
        print(say("Step {} is the newest that verifies: a resume of {} will go on from it.", *usable, path));
      }
      exit_code = std::max(exit_code, worst);
    }
    return exit_code;
  }

 private:
  std::vector<std::string> paths_;
  bool json_ = false;
  bool strict_ = false;
  unsigned threads_ = available_threads();
};

}  // namespace

std::unique_ptr<Command> validate_command() { return std::make_unique<ValidateCommand>(); }

}  // namespace ckpt::cli
