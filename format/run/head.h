// The one object that says what a run in a store consists of (specs/run.md). Nothing here changes the store.
#pragma once

#include <map>
#include <set>

#include "format/run/listing.h"

namespace ckpt {

// What a folder has as a small file or a log: the first bytes of each of some objects, and then the tail.
struct ListedText {
  struct Segment {
    std::string file;
    std::uint64_t bytes;
  };
  std::vector<Segment> segments;
  std::string tail;

  [[nodiscard]] std::uint64_t size() const;
};

struct RunHead {
  std::string run;               // random, and in the name of each of its objects
  std::uint64_t generation = 0;  // how many writers have opened it
  std::string writer;            // random, of the last of them
  std::uint64_t swap = 0;        // the number of that writer's last swap
  std::uint64_t counter = 0;     // of all swaps, so that no two heads have one ETag
  std::vector<Marker> steps;     // oldest first, all with the run's retention
  std::vector<Marker> aside, rolled_back;
  std::vector<std::string> uploads;  // that may be unfinished
  std::map<std::string, ListedText> texts;
  std::string etag;  // with which it was read or written

  // The objects that it lists.
  [[nodiscard]] std::set<std::string> names() const;
  // Whether an earlier writer than its own has made an object of this name.
  [[nodiscard]] bool is_from_earlier_writer(const std::string& name) const;
};

// "STEM.RUN-GENERATION-NUMBER.EXTENSION"
[[nodiscard]] std::string object_name(const Path& usual, const RunHead& head, std::uint64_t number);
// Whether any run's object could have it.
[[nodiscard]] bool is_object_name(const std::string& name);

[[nodiscard]] std::string encode_run_head(const RunHead& head);
[[nodiscard]] Result<RunHead> decode_run_head(std::string_view text);
// Nothing if there is none.
[[nodiscard]] Result<std::optional<RunHead>> read_run_head(FileSystem& fs, const Path& folder);

[[nodiscard]] std::unique_ptr<File> open_listed_text(FileSystem& fs, const Path& path, ListedText text);
// A run's log, events, flags or rollbacks by their path in a folder, wherever the run keeps them. Null if it has none.
[[nodiscard]] Result<std::unique_ptr<File>> open_text(FileSystem& fs, const Path& path);
// All of such a text, if there is one.
[[nodiscard]] Result<std::optional<std::string>> read_text(FileSystem& fs, const Path& path);

}  // namespace ckpt
