#include "format/io/progress.h"

#include <algorithm>
#include <atomic>

namespace ckpt {
namespace {

std::atomic<void (*)(std::string_view)> progress_shower = nullptr;

}  // namespace

void show_progress(void (*show)(std::string_view line)) { progress_shower = show; }

void tell_progress(std::string_view line) {
  if (const auto show = progress_shower.load()) show(line);
}

void TransferProgress::add(const Path& path, std::uint64_t bytes, std::uint64_t object_bytes) {
  using namespace std::chrono_literals;
  const std::lock_guard lock(mutex_);
  const Clock::time_point now = Clock::now();
  if (now - std::exchange(last_, now) > 60s) {  // a file that was left open is read again
    began_ = told_ = now;
    bytes_ = 0;
  }
  bytes_ += bytes;
  if (bytes_ < 1 << 20 || now - told_ < std::clamp<Clock::duration>(told_ - began_, 5s, 60s)) return;
  told_ = now;
  const double rate = static_cast<double>(bytes_) / std::chrono::duration<double>(now - began_).count();
  tell_progress(say("{}: {} {} so far, at {}/s. The object has {}.", path.native(), verb_, human_bytes(bytes_),
                    human_bytes(static_cast<std::uint64_t>(rate)), human_bytes(object_bytes)));
}

}  // namespace ckpt
