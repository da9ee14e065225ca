#include "tools/cli/output.h"

#include <fmt/ranges.h>

#include <algorithm>
#include <cerrno>
#include <cstdio>
#include <system_error>

#include "format/base/json.h"
#include "verify/evidence.h"
#include "verify/health.h"

namespace ckpt::cli {
namespace {

void put_line(std::FILE* stream, std::string_view line) {
  const std::string whole = std::string(line) + '\n';
  std::fwrite(whole.data(), 1, whole.size(), stream);
}

Failure output_failed() {
  return fail(errno == ENOSPC ? Code::DiskFull : Code::IoError, "cannot write the output: {}.",
              std::generic_category().message(errno));
}

}  // namespace

void print(std::string_view line) { put_line(stdout, line); }

void remark(std::string_view line) {
  std::fflush(stdout);
  put_line(stderr, line);
}

Status print_bytes(std::span<const std::byte> bytes) {
  if (std::fwrite(bytes.data(), 1, bytes.size(), stdout) != bytes.size()) return output_failed();
  return {};
}

Status finish_output() {
  if (std::fflush(stdout) != 0 || std::ferror(stdout) != 0) return output_failed();
  return {};
}

void print_table(const Rows& rows, std::string_view right) {
  constexpr std::size_t kWidest = 80;  // one long name must not pad every row
  std::vector<std::size_t> widths(right.size());
  for (const std::vector<std::string>& row : rows) {
    for (std::size_t column = 0; column < row.size(); ++column) {
      widths.at(column) = std::max(widths.at(column), std::min(kWidest, row[column].size()));
    }
  }
  for (const std::vector<std::string>& row : rows) {
    std::string line;
    for (std::size_t column = 0; column < row.size(); ++column) {
      line += right[column] == 'r' ? fmt::format("{:>{}}  ", row[column], widths[column])
                                   : fmt::format("{:<{}}  ", row[column], widths[column]);
    }
    print(line.substr(0, line.find_last_not_of(' ') + 1));
  }
}

void remark_on_pairing(const Source& source) {
  const std::string note = source.pairing() == Pairing::unpaired
                               ? "The optimizer state is unpaired, and goes by its positions. `ckpt inspect` says more."
                               : inference_note(source);
  if (!note.empty()) remark(say("{}: ", source.path()) + note);
}

std::string brief(const Value& value) {
  constexpr std::size_t kLongest = 200;
  const std::string text = json_line(plain_json(value));
  return text.size() > kLongest ? text.substr(0, kLongest) + "..." : text;
}

Result<std::unique_ptr<Source>> open_whole(const Path& path, const OpenOptions& options) {
  std::unique_ptr<Source> source = CKPT_TRY(open_source(any_file_system(), path, options));
  CKPT_TRY(source->check_index());
  for (Error& problem : source->check_rest(options.work)) return Failure(std::move(problem));
  return source;
}

OpenOptions open_options(unsigned threads) {
  return {.check = check_health, .work = {.threads = threads}, .on_skip = [](const Skipped& skipped) {
            remark(skipped.text());
          }};
}

}  // namespace ckpt::cli
