// Changing a run's head, which is only ever replaced on the condition that it is as it was read (specs/run.md).
#pragma once

#include "format/io/object_store.h"
#include "format/run/head.h"

namespace ckpt {

// Fails with AlreadyExists if the prefix has steps but no head, which a new head would hide.
[[nodiscard]] Status check_head_is_not_lost(FileSystem& fs, const Path& folder);

// One call at a time.
class HeadWriter {
 public:
  // It may be called again on another head, and its own effect may be in that one already.
  using Change = std::function<Status(RunHead&)>;

  // Becomes the run's writer, at once. Fails with UnfitFileSystem if the store ignores conditions.
  [[nodiscard]] static Result<HeadWriter> take_over(FileSystem& fs, const Path& folder);
  // For one who only unlists objects, beside any writer. That one takes the change in at its next swap.
  [[nodiscard]] static Result<HeadWriter> visit(FileSystem& fs, const Path& folder);

  // As it was last read or written.
  [[nodiscard]] const RunHead& head() const { return head_; }
  [[nodiscard]] ObjectStore& store() const { return *store_; }

  // Fails with Locked, for good, once another has taken over. After any other failure the change may have been made, or
  // may be until the next swap succeeds.
  [[nodiscard]] Status swap(const Change& change);
  // Deletes what the swaps have unlisted. What it cannot is kept for the next call.
  [[nodiscard]] Status delete_unlisted();

  // A name that no object of the run has ever had.
  [[nodiscard]] std::string new_name(const Path& usual) { return object_name(usual, head_, ++names_); }

 private:
  HeadWriter(FileSystem& fs, Path folder, std::shared_ptr<ObjectStore> store)
      : fs_(fs), folder_(std::move(folder)), store_(std::move(store)) {}

  Result<bool> put(RunHead& next, const std::string& etag);
  Status read_again();
  Status check_conditions();
  Failure superseded() const;

  FileSystem& fs_;
  Path folder_;
  std::shared_ptr<ObjectStore> store_;
  RunHead head_;
  std::string writer_;  // empty for a visitor
  std::uint64_t swaps_ = 0, names_ = 0;
  std::set<std::string> unlisted_;
};

}  // namespace ckpt
