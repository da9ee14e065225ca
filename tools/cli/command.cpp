#include "tools/cli/command.h"

#include "format/parallel.h"

namespace ckpt::cli {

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

Argument positionals(std::string name, std::vector<std::string>& target, std::string help) {
  const auto take = [&target](const std::string& value) {
    target.push_back(value);
    return Status();
  };
  return {.name = std::move(name), .help = std::move(help), .take = take, .many = true};
}

Argument flag(std::string name, bool& target, std::string help) {
  const auto take = [&target](const std::string&) {
    target = true;
    return Status();
  };
  return {std::move(name), std::move(help), take};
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

}  // namespace ckpt::cli
