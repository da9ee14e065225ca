#pragma once

#include <cstddef>
#include <memory>
#include <mutex>
#include <vector>

namespace ckpt {

// Large buffers that are used again, since fresh pages cost as much as filling them. Thread-safe.
class BufferPool {
 public:
  // It holds anything, and comes back to the pool, which must outlive it.
  using Buffer = std::shared_ptr<std::byte>;

  // All have one size.
  [[nodiscard]] Buffer take(std::size_t bytes) {
    const std::lock_guard lock(mutex_);
    std::byte* memory = free_.empty() ? static_cast<std::byte*>(::operator new(bytes)) : free_.back().release();
    if (!free_.empty()) free_.pop_back();
    ++taken_;
    return {memory, [this](std::byte* back) { give(back); }};
  }

 private:
  struct Free {
    void operator()(std::byte* memory) const { ::operator delete(memory); }
  };

  // An idle pool holds nothing.
  void give(std::byte* memory) {
    const std::lock_guard lock(mutex_);
    free_.emplace_back(memory);
    if (--taken_ == 0) free_.clear();
  }

  std::mutex mutex_;
  std::vector<std::unique_ptr<std::byte, Free>> free_;
  std::size_t taken_ = 0;
};

}  // namespace ckpt
