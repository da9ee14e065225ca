#include "tools/cli/progress.h"

#include <poll.h>
#include <sys/ioctl.h>
#include <unistd.h>

#include <algorithm>
#include <boost/algorithm/string/split.hpp>
#include <cstdio>
#include <cstdlib>
#include <map>

#include "tools/cli/output.h"
#include "trainer/kernels/isa.h"

namespace ckpt::cli {
namespace {

constexpr const char* kClearLine = "\r\x1b[K";

std::size_t terminal_columns() {
  winsize size{};
  return ioctl(STDOUT_FILENO, TIOCGWINSZ, &size) == 0 && size.ws_col > 0 ? size.ws_col : 80;
}

std::string clock_text(double seconds) {
  const auto whole = static_cast<std::uint64_t>(std::min(seconds + 0.5, 1e15));
  if (whole < 3600) return fmt::format("{}:{:02}", whole / 60, whole % 60);
  return fmt::format("{}:{:02}:{:02}", whole / 3600, whole / 60 % 60, whole % 60);
}

std::string counted(std::uint64_t number, std::string_view noun) {
  return fmt::format("{} {}{}", number, noun, number == 1 ? "" : "s");
}

}  // namespace

ProgressView::ProgressView() : under_mpirun_(std::getenv("OMPI_COMM_WORLD_SIZE") != nullptr) {
  const char* kind = std::getenv("TERM");
  // mpirun gives its ranks a terminal even when its own output goes to a file.
  terminal_ = isatty(STDOUT_FILENO) != 0 && !under_mpirun_ && (kind == nullptr || std::string_view(kind) != "dumb");
}

ProgressView::~ProgressView() {
  if (!bar_.empty()) print("");
}

void ProgressView::begin(const Training& training) {
  total_steps_ = training.flags.steps;
  const TrainFlags& flags = training.flags;
  batch_tokens_ = flags.accumulate * flags.batch * flags.seq;
  std::map<Role, std::uint64_t> by_role;
  for (std::size_t index = 0; index < training.state.plan().size(); ++index) {
    by_role[training.state.plan()[index].role] += training.state.floats(index).size();
  }
  const std::uint64_t frozen = by_role[Role::frozen];
  const ModelConfig& config = training.config;
  line(say("{} with {} parameters{}: {}, {}, {} channels, context {}, vocabulary {}", arch_title(config.arch),
           with_commas(by_role[Role::trainable] + frozen),
           frozen != 0 ? say(", {} of them frozen", with_commas(frozen)) : "", counted(config.layers, "layer"),
           counted(config.heads, "head"), config.channels, config.context, config.vocab));
  const unsigned ranks = training.ranks().size();
  line(say("Batches of {} x {} tokens, {} an update, {} an epoch; in {}, on {}{} with {}", flags.batch, flags.seq,
           flags.accumulate, with_commas(training.train.batches_per_epoch()), flags.precision,
           ranks > 1 ? say("{} ranks of ", ranks) : "", counted(thread_count(), "thread"), isa_name()));
}

// These three have lines of their own.
void ProgressView::event(const Event& event) {
  if (event.kind != "failed" && event.kind != "saved" && event.kind != "finished") above_bar(remark, event.message);
}

// Once mpirun is told to stop it reads no more, and a line must not keep the ranks from their last save.
void ProgressView::line(std::string_view text) {
  constexpr int kPatienceMs = 50;
  pollfd output{.fd = STDOUT_FILENO, .events = POLLOUT};
  if (!under_mpirun_ || poll(&output, 1, kPatienceMs) > 0) above_bar(print, text);
}

void ProgressView::above_bar(void (*write)(std::string_view), std::string_view text) {
  const std::lock_guard lock(mutex_);
  if (!bar_.empty()) std::fputs(kClearLine, stdout);
  write(text);
  draw_bar();
}

void ProgressView::draw_bar() {
  if (!bar_.empty()) std::fputs((kClearLine + bar_).c_str(), stdout);
  std::fflush(stdout);
}

void ProgressView::updated(const Update& update) {
  constexpr std::uint64_t kMeanOver = 50;
  mean_milliseconds_ +=
      (update.milliseconds - mean_milliseconds_) / static_cast<double>(std::min(++updates_, kMeanOver));
  const std::string rate =
      with_commas(static_cast<std::uint64_t>(1000 * static_cast<double>(batch_tokens_) / mean_milliseconds_));
  if (!terminal_) {
    return line(say("step {}/{}  loss {:.4f}  grad norm {:.3f}  {:.1f} ms  {} tokens/s", update.step, total_steps_,
                    update.loss, update.gradient_norm, update.milliseconds, rate));
  }
  const auto now = std::chrono::steady_clock::now();
  if (now - drawn_at_ < std::chrono::milliseconds(100) && update.step != total_steps_) return;
  drawn_at_ = now;

  const std::string facts =
      say("{}/{}  loss {:.4f}  {} tokens/s  {} left", update.step, total_steps_, update.loss, rate,
          clock_text(mean_milliseconds_ / 1000 * static_cast<double>(total_steps_ - update.step)));
  const std::size_t columns = terminal_columns() - 1;
  const std::size_t width = std::clamp<std::size_t>(columns - std::min(columns, facts.size() + 3), 0, 24);
  const std::size_t filled = width * update.step / total_steps_;
  const std::string gauge = width < 5 ? "" : "[" + std::string(filled, '#') + std::string(width - filled, '.') + "] ";
  const std::lock_guard lock(mutex_);
  bar_ = (gauge + facts).substr(0, columns);
  draw_bar();
}

void ProgressView::validated(std::uint64_t step, float loss) {
  line(say("step {}  validation loss {:.4f}", step, loss));
}

void ProgressView::sampled(std::uint64_t step, const std::string& text) {
  std::vector<std::string> lines;
  boost::split(lines, text, [](char byte) { return byte == '\n'; });
  std::string shown = say("step {}  sample:", step);
  for (const std::string& each : lines) shown += say("\n  | {}", each);
  line(shown);
}

void ProgressView::committed(std::uint64_t step) { line(say("step {}  saved", step)); }

}  // namespace ckpt::cli
