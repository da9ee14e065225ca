// Word of an upload or a download that takes long.
#pragma once

#include <chrono>
#include <mutex>

#include "format/io/file_system.h"

namespace ckpt {

// From now on the function is given each such line, on any thread.
void show_progress(void (*show)(std::string_view line));
// Hands it a line about another long wait.
void tell_progress(std::string_view line);

// It speaks after five seconds, and then less and less often, down to once a minute. Thread-safe.
class TransferProgress {
 public:
  explicit TransferProgress(const char* verb) : verb_(verb) {}

  void add(const Path& path, std::uint64_t bytes, std::uint64_t object_bytes);

 private:
  using Clock = std::chrono::steady_clock;

  const char* verb_;
  std::mutex mutex_;
  std::uint64_t bytes_ = 0;
  Clock::time_point began_ = Clock::now(), last_ = began_, told_ = began_;
};

}  // namespace ckpt
