// Ranks as threads of one process, whose messages go through memory.
#pragma once

#include <algorithm>
#include <atomic>
#include <condition_variable>
#include <deque>
#include <mutex>
#include <thread>

#include "format/run/ranks.h"

namespace ckpt {

class SimulatedRanks final : public Ranks {
 public:
  // Asked before each exchange, by one rank at a time: whether the rank dies there, which ends the job.
  using Dies = std::function<bool(unsigned rank)>;

  // Calls the job on each of so many ranks, and returns when all have.
  static void run(unsigned size, const std::function<void(SimulatedRanks&)>& job, const Dies& dies = {}) {
    Network network{std::vector<Mailbox>(size), dies};
    std::vector<std::jthread> threads;
    threads.reserve(size);
    for (unsigned rank = 0; rank < size; ++rank) {
      threads.emplace_back([&, rank] {
        SimulatedRanks background(network, rank, nullptr);
        SimulatedRanks ranks(network, rank, &background);
        job(ranks);
      });
    }
  }

  [[nodiscard]] unsigned rank() const override { return rank_; }
  [[nodiscard]] unsigned size() const override { return network_.mailboxes.size(); }
  [[nodiscard]] Ranks& background() override { return background_ != nullptr ? *background_ : *this; }

  // Of this rank so far, sent and received together.
  [[nodiscard]] std::uint64_t messages() const { return messages_; }
  [[nodiscard]] std::uint64_t bytes() const { return bytes_; }
  [[nodiscard]] std::uint64_t most_bytes_at_once() const { return most_bytes_; }

 private:
  struct Mailbox {
    std::mutex mutex;
    std::condition_variable arrived;
    std::map<std::pair<unsigned, bool>, std::deque<std::vector<std::byte>>> queues;  // by sender and channel
  };
  struct Network {
    std::vector<Mailbox> mailboxes;
    const Dies& dies;
    std::mutex mutex;
    std::atomic<bool> broken = false;
  };

  SimulatedRanks(Network& network, unsigned rank, Ranks* background)
      : network_(network), rank_(rank), background_(background) {}

  bool dies_now() {
    if (!network_.dies) return false;
    const std::lock_guard lock(network_.mutex);
    if (!network_.dies(rank_)) return false;
    network_.broken = true;
    for (Mailbox& mailbox : network_.mailboxes) {
      const std::lock_guard theirs(mailbox.mutex);
      mailbox.arrived.notify_all();
    }
    return true;
  }

  Status transfer(std::span<const Message> sends, std::span<const Message> receives) override {
    if (dies_now()) return fail(Code::IoError, "cut off.");
    const std::uint64_t before = bytes_;
    for (const Message& send : sends) {
      Mailbox& theirs = network_.mailboxes[send.peer];
      const std::lock_guard lock(theirs.mutex);
      theirs.queues[{rank_, background_ == nullptr}].emplace_back(send.bytes.begin(), send.bytes.end());
      theirs.arrived.notify_all();
      bytes_ += send.bytes.size();
    }
    Mailbox& mine = network_.mailboxes[rank_];
    std::unique_lock lock(mine.mutex);
    for (const Message& receive : receives) {
      auto& queue = mine.queues[{receive.peer, background_ == nullptr}];
      mine.arrived.wait(lock, [&] { return !queue.empty() || network_.broken; });
      if (queue.empty()) return fail(Code::IoError, "a rank is gone.");
      if (queue.front().size() != receive.bytes.size()) throw std::logic_error("the ranks are out of step");
      std::ranges::copy(queue.front(), receive.bytes.begin());
      queue.pop_front();
      bytes_ += receive.bytes.size();
    }
    messages_ += sends.size() + receives.size();
    most_bytes_ = std::max(most_bytes_, bytes_ - before);
    return {};
  }

  Network& network_;
  unsigned rank_;
  Ranks* background_;
  std::uint64_t messages_ = 0, bytes_ = 0, most_bytes_ = 0;
};

}  // namespace ckpt
