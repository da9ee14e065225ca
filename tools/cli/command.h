// What a command is. Only main.cpp knows the argument parser, which is slow to compile.
#pragma once

#include <functional>
#include <memory>
#include <string>
#include <vector>

#include "format/base/parallel.h"
#include "format/base/result.h"

namespace ckpt::cli {

// One positional argument ("PATH") or flag ("--json").
struct Argument {
  std::string name;
  std::string help;
  std::function<Status(const std::string&)>
      take;                // for each value, in the order typed; a flag without a value is given ""
  std::string value_name;  // "N"; "[N]" if it may be left out; empty for a flag without a value
  bool required = false;   // a positional argument always is
  bool many = false;
  bool may_be_off = false;  // a flag that also takes =true and =false, and is given that word
  std::string group = "Options";
};

class Command {
 public:
  struct Help {
    std::string name;
    std::string summary;
    std::string examples;
  };

  virtual ~Command() = default;
  [[nodiscard]] virtual Help help() const = 0;
  [[nodiscard]] virtual std::vector<Argument> arguments() = 0;
  // The exit code. An error is printed, and its fault is the exit code.
  [[nodiscard]] virtual Result<int> run() = 0;
};

[[nodiscard]] Argument positional(std::string name, std::string& target, std::string help);
[[nodiscard]] Argument positionals(std::string name, std::vector<std::string>& target, std::string help);
[[nodiscard]] Argument flag(std::string name, bool& target, std::string help);
[[nodiscard]] Argument option(std::string name, std::string value_name, std::string& target, std::string help);
[[nodiscard]] Argument repeated_option(std::string name, std::string value_name, std::vector<std::string>& target,
                                       std::string help);
[[nodiscard]] Argument count_option(std::string name, std::uint64_t& target, std::uint64_t least, std::string help);
// A finite number from 0 on. `needs` says in a message which ones fit.
[[nodiscard]] Argument real_option(std::string name, double& target, const char* needs, std::string help,
                                   bool (*fits)(double) = nullptr);
[[nodiscard]] Argument threads_option(unsigned& target);
[[nodiscard]] Argument required(Argument argument);

// Work that SIGINT and SIGTERM cancel, so that it removes its temporary files.
[[nodiscard]] Work until_signal(unsigned threads);
// Has a further signal do the same.
void catch_signal(int number);
// The first that came, or 0.
[[nodiscard]] int caught_signal();
// Fails with Cancelled once one has.
[[nodiscard]] Status check_signal();
// A poll that fails once Ctrl-C is pressed from now on.
[[nodiscard]] std::function<Status()> until_next_ctrl_c();

[[nodiscard]] std::unique_ptr<Command> average_command();
[[nodiscard]] std::unique_ptr<Command> bench_command();
[[nodiscard]] std::unique_ptr<Command> cat_command();
[[nodiscard]] std::unique_ptr<Command> convert_command();
[[nodiscard]] std::unique_ptr<Command> copy_command();
[[nodiscard]] std::unique_ptr<Command> diff_command();
[[nodiscard]] std::unique_ptr<Command> edit_command();
[[nodiscard]] std::unique_ptr<Command> eval_command();
[[nodiscard]] std::unique_ptr<Command> generate_command();
[[nodiscard]] std::unique_ptr<Command> inspect_command();
[[nodiscard]] std::unique_ptr<Command> latest_command();
[[nodiscard]] std::unique_ptr<Command> layout_command();
[[nodiscard]] std::unique_ptr<Command> list_command();
[[nodiscard]] std::unique_ptr<Command> prune_command();
[[nodiscard]] std::unique_ptr<Command> repair_command();
[[nodiscard]] std::unique_ptr<Command> report_command();
[[nodiscard]] std::unique_ptr<Command> rollback_command();
[[nodiscard]] std::unique_ptr<Command> stats_command();
[[nodiscard]] std::unique_ptr<Command> tokenize_command();
[[nodiscard]] std::unique_ptr<Command> train_command();
[[nodiscard]] std::unique_ptr<Command> validate_command();
[[nodiscard]] std::unique_ptr<Command> why_command();

}  // namespace ckpt::cli
