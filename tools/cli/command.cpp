#include "tools/cli/command.h"

#include <atomic>
#include <csignal>

namespace ckpt::cli {
namespace {

std::atomic<int> signal_number = 0;
std::atomic<int> ctrl_c_count = 0;

}  // namespace

Argument option(std::string name, std::string value_name, std::string& target, std::string help) {
  const auto take = [&target](const std::string& value) {
    target = value;
    return Status();
  };
  return {std::move(name), std::move(help), take, std::move(value_name)};
}

Argument positional(std::string name, std::string& target, std::string help) {
  return option(std::move(name), "", target, std::move(help));
}

Argument repeated_option(std::string name, std::string value_name, std::vector<std::string>& target, std::string help) {
  const auto take = [&target](const std::string& value) {
    target.push_back(value);
    return Status();
  };
  return {std::move(name), std::move(help), take, std::move(value_name)};
}

Argument positionals(std::string name, std::vector<std::string>& target, std::string help) {
  Argument argument = repeated_option(std::move(name), "", target, std::move(help));
  argument.many = true;
  return argument;
}

Argument flag(std::string name, bool& target, std::string help) {
  const auto take = [&target](const std::string&) {
    target = true;
    return Status();
  };
  return {std::move(name), std::move(help), take};
}

Argument count_option(std::string name, std::uint64_t& target, std::uint64_t least, std::string help) {
  const auto take = [&target, least, long_name = name.substr(0, name.find(','))](const std::string& value) -> Status {
    const std::optional<std::uint64_t> count = parse_count(value);
    if (!count || *count < least) {
      return fail(Code::BadUsage, "{} needs a whole number from {} on, not \"{}\".", long_name, least, value);
    }
    target = *count;
    return {};
  };
  return {std::move(name), std::move(help), take, "N"};
}

Argument real_option(std::string name, double& target, const char* needs, std::string help, bool (*fits)(double)) {
  const auto take = [=, &target](const std::string& text) -> Status {
    const std::optional<double> number = parse_amount(text);
    if (!number || (fits != nullptr && !fits(*number)))
      return fail(Code::BadUsage, "{} needs {}, not \"{}\".", name, needs, text);
    target = *number;
    return {};
  };
  return {std::move(name), std::move(help), take, "X"};
}

Argument threads_option(unsigned& target) {
  const auto take = [&target](const std::string& value) -> Status {
    const std::optional<std::uint64_t> count = parse_count(value);
    if (!count || *count > kMaxThreads) {
      return fail(Code::BadUsage, "--threads needs a number up to {}, not \"{}\".", kMaxThreads, value);
    }
    target = *count == 0 ? available_threads() : *count;
    return {};
  };
  return {"--threads", "Threads to use; by default, or with 0, all", take, "N"};
}

Argument required(Argument argument) {
  argument.required = true;
  return argument;
}

void catch_signal(int number) {
  std::signal(number, [](int caught) {
    if (caught == SIGINT) ++ctrl_c_count;
    int none = 0;
    signal_number.compare_exchange_strong(none, caught);
  });
}

Work until_signal(unsigned threads) {
  for (const int number : {SIGINT, SIGTERM}) catch_signal(number);
  return {threads, check_signal};
}

Status check_signal() { return signal_number != 0 ? fail(Code::Cancelled, "stopped; nothing was written.") : Status(); }

std::function<Status()> until_next_ctrl_c() {
  return [before = ctrl_c_count.load()] { return ctrl_c_count != before ? check_signal() : Status(); };
}

int caught_signal() { return signal_number; }

}  // namespace ckpt::cli
