// What is known of a run's steps: their markers and their scores. It is read from the folder once and then kept up, so
// that the calls of a save do not grow with the steps that are kept.
#pragma once

#include <functional>
#include <map>
#include <mutex>

#include "format/base/value.h"
#include "format/run/listing.h"

namespace ckpt {

// One thread at a time may change the steps. Any may note a line or ask for the scores meanwhile.
class StepIndex {
 public:
  StepIndex(FileSystem& fs, Path folder) : fs_(fs), folder_(std::move(folder)) {}

  // Without a policy it takes that of the newest marker.
  [[nodiscard]] Status load(const Listing& listing, std::optional<Retention> policy = std::nullopt);

  [[nodiscard]] const Retention& policy() const { return policy_; }
  [[nodiscard]] const std::vector<StepNames>& names() const { return names_; }
  // In the same order.
  [[nodiscard]] std::vector<StepRecord> records() const;

  // A step that has just got its marker.
  void add(const StepNames& names, bool healthy);
  void set_score(std::uint64_t step, std::optional<double> score);
  // Steps that are gone, in order.
  void forget(const std::vector<std::uint64_t>& steps);
  // A step that is known to be damaged counts for no rule.
  void mark_lost(std::uint64_t step);
  // Of the log. A later score of a step replaces an earlier one.
  void note_line(std::string_view line);

  [[nodiscard]] std::optional<StepRecord> best() const;
  // Whether the score of a step that is not yet saved would put it among the best that are kept.
  [[nodiscard]] bool would_be_best(std::uint64_t step) const;

  // The records, once it has looked whether the newest and the best steps are still there.
  [[nodiscard]] std::vector<StepRecord> confirmed_records();
  // The steps that no rule keeps, and that are the run's own and not in use by a reader.
  [[nodiscard]] std::vector<std::uint64_t> surplus();
  // The newest marker and the scores must be durable.
  using Remove = std::function<Status(std::span<const StepNames>, std::vector<std::uint64_t>& removed)>;
  [[nodiscard]] Status remove(const std::vector<std::uint64_t>& steps, const Remove& by);

 private:
  void note_entry(std::uint64_t step, const Value& entry);
  [[nodiscard]] StepState read_state(const StepNames& names) const;
  [[nodiscard]] std::size_t place_of(std::uint64_t step) const;
  [[nodiscard]] Result<bool> has_its_size(const StepNames& names) const;
  [[nodiscard]] bool is_ours_to_delete(const StepNames& names) const;

  FileSystem& fs_;
  Path folder_;
  Retention policy_;
  std::vector<StepNames> names_;

  mutable std::mutex mutex_;
  std::vector<StepRecord> records_;
  std::map<std::uint64_t, double> scores_ahead_;  // of the steps after the newest
};

}  // namespace ckpt
