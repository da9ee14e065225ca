#include <fmt/chrono.h>

#include <algorithm>
#include <boost/algorithm/string/erase.hpp>
#include <boost/algorithm/string/join.hpp>
#include <cmath>

#include "format/run/inventory.h"
#include "tools/cli/command.h"
#include "tools/cli/output.h"
#include "tools/cli/runs.h"

namespace ckpt::cli {
namespace {

std::string age_text(double time) {
  const double seconds = std::max(0.0, seconds_since_1970() - time);
  for (const auto& [unit, length] : {std::pair("d", 86400), {"h", 3600}, {"min", 60}}) {
    if (seconds >= 2 * length) return say("{:.0f} {}", std::floor(seconds / length), unit);
  }
  return say("{:.0f} s", std::floor(seconds));
}

std::string time_text(std::optional<double> time) {
  const auto seconds = static_cast<std::time_t>(time.value_or(0));
  std::tm local{};
  return time && localtime_r(&seconds, &local) != nullptr ? fmt::format("{:%F %T}", local) : "-";
}

std::string failure_text(const Inventory& run, std::size_t most_bytes) {
  const Event& failure = run.last_failure.value();
  const std::string whole = boost::erase_all_copy(failure.message, (run.folder / "").native());
  std::string message = whole.substr(0, most_bytes);
  while (!is_utf8(message)) message.pop_back();
  return fmt::format("{} at step {}{}: {}{}", printable(failure.kind), failure.step,
                     failure.time != 0 ? ", " + age_text(failure.time) + " ago" : "", message,
                     message.size() < whole.size() ? "..." : "");
}

// The score first, then what sounds like a measure of quality, then the rest.
std::vector<std::string> score_columns(const Inventory& run) {
  constexpr std::size_t kMostColumns = 4;
  std::map<std::string, int> ranks;
  for (const ListedStep& step : run.steps) {
    for (const auto& [name, number] : step.scores) {
      const bool of_quality =
          std::ranges::any_of(std::array{"loss", "val", "acc", "score"},
                              [&, &key = name](const char* word) { return key.find(word) != key.npos; });
      ranks[name] = name == run.policy.best ? 0 : of_quality ? 1 : 2;
    }
  }
  std::vector<std::string> names;
  names.reserve(ranks.size());
  for (const auto& entry : ranks) names.push_back(entry.first);
  std::ranges::stable_sort(names, {}, [&](const std::string& name) { return ranks[name]; });
  names.resize(std::min(names.size(), kMostColumns));
  return names;
}

void print_steps(const Inventory& run) {
  const std::vector<std::string> columns = score_columns(run);
  Rows rows{{"step", "size", "written", "health"}};
  for (const std::string& name : columns) rows[0].push_back(printable(name));
  rows[0].emplace_back("kept as");
  for (const ListedStep& step : run.steps) {
    auto& row = rows.emplace_back(std::vector{std::to_string(step.record.step), human_bytes(step.bytes),
                                              time_text(step.time), std::string(step.health())});
    for (const std::string& name : columns)
      row.push_back(step.scores.contains(name) ? say("{:.5g}", step.scores.at(name)) : "-");
    row.push_back(step.why_kept().empty() ? "-" : boost::join(step.why_kept(), ", "));
  }
  if (!run.steps.empty()) print_table(rows, "rrll" + std::string(columns.size(), 'r') + "l");
  if (!run.steps.empty()) print("");
  print(say("Its writer {}. {}",
            run.state == RunState::running   ? "is running"
            : run.state == RunState::unknown ? "is running, or was killed"
            : run.state == RunState::gone    ? "is gone"
                                             : "has " + std::string(state_name(run.state)),
            run.resume ? say("A resume would take step {}.", *run.resume) : "There is no step to resume from."));
  if (run.freeable_bytes != 0) print(say("`ckpt prune` would free {}.", human_bytes(run.freeable_bytes)));
  if (run.last_failure) print("Last failure: " + failure_text(run, std::string::npos));
}

std::vector<std::string> row_of(const Inventory& run) {
  constexpr std::size_t kShortMessage = 100;
  const ListedStep* resume = run.find(run.resume);
  return {printable(run.folder.native()),
          resume != nullptr ? std::to_string(resume->record.step) : "-",
          resume != nullptr && resume->time ? age_text(*resume->time) : "-",
          std::string(state_name(run.state)),
          human_bytes(run.freeable_bytes),
          run.last_failure ? failure_text(run, kShortMessage) : "-"};
}

class ListCommand final : public Command {
 public:
  [[nodiscard]] Help help() const override {
    return {"list", "Show a run's steps, or how each run under a folder is doing; it reads no tensor",
            "  ckpt list run\n"
            "  ckpt list runs --json | jq -r 'select(.live | not) | .path'"};
  }

  std::vector<Argument> arguments() override {
    return {positional("PATH", path_, "A run folder, or a folder of runs"),
            flag("--json", json_, "Print a line of JSON for each run")};
  }

  Result<int> run() override {
    FileSystem& fs = any_file_system();
    const std::vector<Path> folders = CKPT_TRY(find_runs(fs, path_));
    const bool alone = folders.front() == path_;
    Rows rows{{"run", "step", "age", "writer", "to free", "last failure"}};
    int exit_code = 0;
    for (const Path& folder : folders) {
      const Result<Inventory> found =
          take_inventory(fs, folder, alone || json_ ? Scores::of_every_step : Scores::for_the_policy);
      if (!found) {
        remark(describe(found.error()));
        exit_code = std::max(exit_code, static_cast<int>(fault_of(found.error().code)));
      } else if (json_) {
        print(inventory_json(*found));
      } else {
        alone ? print_steps(*found) : rows.push_back(row_of(*found));
      }
    }
    if (rows.size() > 1) print_table(rows, "lrrlrl");
    return exit_code;
  }

 private:
  std::string path_;
  bool json_ = false;
};

}  // namespace

std::unique_ptr<Command> list_command() { return std::make_unique<ListCommand>(); }

}  // namespace ckpt::cli
