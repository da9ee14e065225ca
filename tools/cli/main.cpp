#include <CLI/CLI.hpp>
#include <csignal>
#include <map>
#include <new>

#include "format/file/frame.h"
#include "format/io/http.h"
#include "format/io/progress.h"
#include "tools/cli/command.h"
#include "tools/cli/output.h"
#include "trainer/kernels/isa.h"
#include "trainer/train/mpi.h"

namespace ckpt::cli {
namespace {

constexpr const char* kFooter = R"(A PATH is a checkpoint or a run folder, which means its newest usable step.
Either may be in a bucket, as s3://BUCKET/KEY.
Exit codes: 0 fine; 1 rejected, unhealthy or different; 2 wrong usage; 3 the system failed.

Examples:
  ckpt train --out run --train book.txt --steps 500
  ckpt validate run
  ckpt inspect --help)";

std::string version_text() {
  const Status chosen = select_isa_from_environment();
  return fmt::format("ckpt {}\nformat version: {}\ninstruction set: {}\nMPI: {}\nS3: {}", CKPT_VERSION, kVersion,
                     chosen ? std::string(isa_name()) : chosen.error().message, mpi_support(), http_library());
}

struct Entry {
  std::unique_ptr<Command> command;
  CLI::App* parser = nullptr;
  std::map<const CLI::Option*, Argument> arguments;
};

CLI::Option* declare(CLI::App& parser, const Argument& argument) {
  const bool is_positional = !argument.name.starts_with('-');
  if (!is_positional && argument.value_name.empty()) {
    return parser.add_flag(argument.name, argument.help)
        ->disable_flag_override(!argument.may_be_off)
        ->group(argument.group);
  }
  CLI::Option* option = parser.add_option(argument.name, CLI::callback_t(), argument.help);
  option->type_name(argument.value_name)->required(is_positional || argument.required);
  if (!is_positional) option->group(argument.group);
  if (argument.many) return option->expected(1, -1)->allow_extra_args()->take_all();
  if (argument.value_name.starts_with('[')) option->expected(0, 1);
  return option->take_last();
}

Entry add_command(CLI::App& app, std::unique_ptr<Command> command) {
  const Command::Help help = command->help();
  Entry entry{std::move(command), app.add_subcommand(help.name, help.summary)->footer("Examples:\n" + help.examples)};
  entry.parser->group("Commands");
  for (const Argument& argument : entry.command->arguments()) {
    entry.arguments.emplace(declare(*entry.parser, argument), argument);
  }
  return entry;
}

Result<int> run_command(const Entry& entry) {
  std::map<const CLI::Option*, std::size_t> taken;
  for (const CLI::Option* option : entry.parser->parse_order()) {
    CKPT_TRY(entry.arguments.at(option).take(option->results().at(taken[option]++)));
  }
  const int exit_code = CKPT_TRY(entry.command->run());
  CKPT_TRY(finish_output());
  return exit_code;
}

Result<int> dispatch(int argc, char** argv) {
  CLI::App app("Verified checkpoints: what loads is what was saved.", "ckpt");
  app.footer(kFooter)->require_subcommand(0, 1)->set_version_flag("--version", version_text, "Say what this build has");
  std::vector<Entry> entries;
  for (const auto make : {
           train_command,  generate_command, eval_command,    tokenize_command, inspect_command, validate_command,
           cat_command,    convert_command,  average_command, diff_command,     stats_command,   edit_command,
           repair_command, report_command,   why_command,     list_command,     latest_command,  rollback_command,
           prune_command,  copy_command,     layout_command,  bench_command,
       }) {
    entries.push_back(add_command(app, make()));
  }
  try {
    app.parse(argc, argv);
  } catch (const CLI::Success& asked) {
    return app.exit(asked);
  } catch (const CLI::ParseError& error) {
    const std::vector<CLI::App*> chosen = app.get_subcommands();
    return fail(Code::BadUsage, "{}. See `ckpt {}--help`.", error.what(),
                chosen.empty() ? "" : chosen.front()->get_name() + " ");
  }
  for (const Entry& entry : entries) {
    if (entry.parser->parsed()) return run_command(entry);
  }
  remark(app.help());
  return static_cast<int>(Fault::usage);
}

}  // namespace
}  // namespace ckpt::cli

int main(int argc, char** argv) {
  std::signal(SIGXFSZ, SIG_IGN);  // a limit on file size is then an error like any full disk
  ckpt::show_progress(ckpt::cli::remark);
  const ckpt::Interruptible by_signal(ckpt::cli::check_signal);
  ckpt::Result<int> outcome;
  try {
    outcome = ckpt::cli::dispatch(argc, argv);
  } catch (const std::bad_alloc&) {
    outcome = ckpt::fail(ckpt::Code::OutOfMemory, "the system refused more memory.");
  } catch (const std::system_error& error) {
    outcome = ckpt::fail(ckpt::Code::IoError, "{}.", error.what());
  }
  if (outcome) return *outcome;
  ckpt::cli::remark(describe(outcome.error()));
  return static_cast<int>(fault_of(outcome.error().code));
}
