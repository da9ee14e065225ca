// A run's steps in a store. Each change is one swap of the head, and only what a swap has unlisted is deleted.
#include <algorithm>
#include <array>
#include <mutex>

#include "format/io/temporary.h"
#include "format/run/event.h"
#include "format/run/head_writer.h"
#include "format/run/line_log.h"
#include "format/run/step_store.h"

namespace ckpt {
namespace {

constexpr std::uint64_t kMostTailBytes = 128 << 10;
constexpr std::uint64_t kMostSegmentBytes = 8 << 20;

// Takes out those that `leave`, in order.
std::vector<Marker> take_steps(std::vector<Marker>& steps, const std::function<bool(const Marker&)>& leave) {
  const auto leaving = std::stable_partition(steps.begin(), steps.end(), std::not_fn(leave));
  std::vector<Marker> taken(leaving, steps.end());
  steps.erase(leaving, steps.end());
  return taken;
}

// One replaces an earlier save of its step there, so that a job which diverges at every restart does not fill the
// store.
void put_aside(RunHead& head, const std::function<bool(const Marker&)>& leave) {
  for (const Marker& marker : take_steps(head.steps, leave)) {
    std::erase_if(head.aside, [&](const Marker& old) { return old.step == marker.step; });
    head.aside.push_back(marker);
  }
}

void forget_uploads(RunHead& head, const std::vector<std::string>& names) {
  for (const std::string& name : names) std::erase(head.uploads, name);
}

void truncate_text(ListedText& text, std::uint64_t bytes) {
  for (ListedText::Segment& segment : text.segments) bytes -= segment.bytes = std::min(segment.bytes, bytes);
  std::erase_if(text.segments, [](const ListedText::Segment& segment) { return segment.bytes == 0; });
  text.tail.resize(std::min<std::uint64_t>(text.tail.size(), bytes));
}

class BucketStore final : public StepStore {
 public:
  BucketStore(std::shared_ptr<FileSystem> pinned, Path folder, HeadWriter writer)
      : StepStore(std::move(pinned), std::move(folder)), writer_(std::move(writer)) {
    open_at_end(events_);
  }

  // A swap that succeeds also ends all doubt about those that have failed.
  Status recover() override {
    if (!std::exchange(just_opened_, false)) CKPT_TRY(swap([](RunHead&) { return Status(); }));
    strays_.clear();
    {
      const std::lock_guard lock(mutex_);
      log_ = {kLogName};
    }
    std::ignore = sweep();
    return {};
  }

  Result<std::optional<Path>> roll_back(Listing& listing, std::uint64_t step) override {
    if (listing.steps.empty() || listing.steps.back().step <= step) return std::nullopt;
    const std::string record = encode_rollbacks({{step, random_hex()}});
    const auto go_back = [&](RunHead& head) -> Status {
      for (const Marker& marker : take_steps(head.steps, [&](const Marker& one) { return one.step > step; })) {
        head.rolled_back.push_back(marker);
      }
      CKPT_TRY(append(head.texts[kRollbacksName], record));
      return cut_log(head, step);
    };
    CKPT_TRY(swap(go_back));
    std::erase_if(listing.steps, [&](const StepNames& names) { return names.step > step; });
    return path();
  }

  Status set_aside(std::span<const StepNames> steps) override {
    if (steps.empty()) return {};
    return swap([&](RunHead& head) {
      put_aside(head, [&](const Marker& one) { return std::ranges::count(steps, one.step, &StepNames::step) != 0; });
      return Status();
    });
  }

  Status adopt(const Marker& marker) override {
    return commit(marker, {}).map([](const StepNames&) {});
  }

  Status open_log(std::optional<std::uint64_t> step) override {
    CKPT_TRY(swap([&](RunHead& head) {
      put_aside(head, [&](const Marker& one) { return one.step > step; });
      return cut_log(head, step);
    }));
    open_at_end(log_);
    return {};
  }

  void append_to_log(std::string_view line) override { add_line(log_, line); }
  void append_to_events(std::string_view line) override { add_line(events_, line); }
  Status sync_log() override { return send_lines(log_); }
  void flush_events() override { std::ignore = send_lines(events_); }

  Status put_text(const std::string& name, std::string_view text) override {
    return swap([&](RunHead& head) { return append(head.texts[name] = {}, text); });
  }

  Status splice_text(const std::string& name, std::uint64_t kept, File& model, std::uint64_t end) override {
    const auto splice = [&](RunHead& head) -> Status {
      CKPT_TRY(cut_text(head, name, kept));
      return append_from(head.texts[name], model, kept, end);
    };
    CKPT_TRY(swap(splice));
    if (name == kEventsName) open_at_end(events_);
    return {};
  }

  // Some stores list an unfinished upload only by its exact key, so that is on record before the upload begins.
  Result<std::string> begin_step(std::uint64_t step, const Retry&) override {
    const std::vector<std::string> cleared = abort_uploads();
    const std::string name = writer_.new_name(step_file_name(step));
    CKPT_TRY(swap([&](RunHead& head) {
      forget_uploads(head, cleared);
      head.uploads.push_back(name);
      return Status();
    }));
    return name;
  }

  Result<StepNames> commit(const Marker& given, const Retry&) override {
    Marker marker = given;
    marker.time = seconds_since_1970();
    const Status committed = swap([&](RunHead& head) -> Status {
      std::erase(head.uploads, marker.file);
      std::erase_if(head.steps, [&](const Marker& one) { return strays_.contains(one.file); });
      const auto place = std::ranges::lower_bound(head.steps, marker.step, {}, &Marker::step);
      if (place != head.steps.end() && place->step == marker.step) {
        return at(path().native(), fail(Code::StepNotNewer, "the run has a step {} already.", marker.step));
      }
      head.steps.insert(place, marker);
      return {};
    });
    if (committed) {
      strays_.clear();
      return names_of(marker);
    }
    strays_.insert(marker.file);
    // No swap of this writer's can succeed any more, and the next one may have swept before the object was there.
    const RunHead& head = writer_.head();
    if (head.is_from_earlier_writer(marker.file) && !head.names().contains(marker.file)) {
      std::ignore = files().remove(path() / marker.file);
    }
    return Failure(committed.error());
  }

  Status remove(std::span<const StepNames> steps, std::vector<std::uint64_t>& removed) override {
    CKPT_TRY(swap([&](RunHead& head) {
      std::erase_if(head.steps, [&](const Marker& one) {
        return std::ranges::binary_search(steps, one.step, {}, &StepNames::step);
      });
      return Status();
    }));
    for (const StepNames& names : steps) removed.push_back(names.step);
    return writer_.delete_unlisted();
  }

 private:
  // The lines that the head may lack. They belong at `start`, so a swap whose outcome is unknown doubles none.
  struct Appending {
    const char* name;
    std::optional<std::uint64_t> start;  // none while it is closed
    std::string lines;
  };

  [[nodiscard]] std::uint64_t size_of(const char* name) const {
    const auto text = writer_.head().texts.find(name);
    return text != writer_.head().texts.end() ? text->second.size() : 0;
  }

  void open_at_end(Appending& text) {
    const std::lock_guard lock(mutex_);
    text.start = size_of(text.name);
  }

  void add_line(Appending& text, std::string_view line) {
    const std::lock_guard lock(mutex_);
    if (text.start) text.lines.append(line).push_back('\n');
  }

  Status send_lines(const Appending& text) {
    std::unique_lock lock(mutex_);
    if (text.lines.empty()) return {};
    lock.unlock();
    return swap([](RunHead&) { return Status(); });
  }

  // Every swap takes the waiting lines along.
  Status swap(const HeadWriter::Change& change) {
    std::unique_lock lock(mutex_);
    const std::array waiting{log_, events_};
    lock.unlock();
    const auto with_lines = [&](RunHead& head) -> Status {
      for (const Appending& one : waiting) {
        if (one.lines.empty()) continue;
        ListedText& text = head.texts[one.name];
        const std::uint64_t there = std::clamp(text.size(), *one.start, *one.start + one.lines.size()) - *one.start;
        CKPT_TRY(append(text, std::string_view(one.lines).substr(there)));
      }
      return change(head);
    };
    CKPT_TRY(writer_.swap(with_lines));
    lock.lock();
    for (const auto& [text, sent] : {std::pair(&log_, waiting[0].lines.size()), {&events_, waiting[1].lines.size()}}) {
      text->lines.erase(0, sent);
      if (text->start) *text->start += sent;
    }
    lock.unlock();
    std::ignore = writer_.delete_unlisted();
    return {};
  }

  // The head is JSON, so what is not UTF-8 cannot stay in it.
  Status append(ListedText& text, std::string_view bytes) {
    text.tail += bytes;
    if (text.tail.size() <= kMostTailBytes && is_utf8(text.tail)) return {};
    const std::string name = writer_.new_name("lines.txt");
    CKPT_TRY(
        writer_.store().send({.kind = StoreRequest::Kind::put, .path = path() / name, .body = bytes_of(text.tail)}));
    text.segments.push_back({name, std::exchange(text.tail, {}).size()});
    return {};
  }

  Status append_from(ListedText& text, File& file, std::uint64_t begin, std::uint64_t end) {
    for (; begin < end; begin += kMostSegmentBytes) {
      const std::string bytes = CKPT_TRY(read_string(file, begin, std::min(kMostSegmentBytes, end - begin)));
      CKPT_TRY(append(text, bytes));
    }
    return {};
  }

  Status cut_text(RunHead& head, const std::string& name, std::uint64_t kept) {
    ListedText& text = head.texts[name];
    if (kept >= text.size()) return {};
    const std::unique_ptr<File> old = open_listed_text(files(), path() / name, text);
    CKPT_TRY(append_from(head.texts[Path(kAsideName) / name], *old, kept, text.size()));
    truncate_text(text, kept);
    return {};
  }

  Status cut_log(RunHead& head, std::optional<std::uint64_t> step) {
    const LogCut cut = CKPT_TRY(plan_cut(*open_listed_text(files(), path() / kLogName, head.texts[kLogName]), step));
    CKPT_TRY(cut_text(head, kLogName, cut.tail));
    return append(head.texts[kLogName], cut.late);
  }

  // Returns the recorded keys that have no unfinished upload now.
  std::vector<std::string> abort_uploads() {
    std::vector<std::string> cleared;
    for (const std::string& name : writer_.head().uploads) {
      const auto is_its = [](const UnfinishedUpload& upload) { return upload.name.empty(); };
      if (writer_.store().abort_uploads(path() / name, is_its)) cleared.push_back(name);
    }
    return cleared;
  }

  // No earlier writer can list anything any more, so what this head does not list of theirs never will be.
  Status sweep() {
    if (writer_.head().generation == 1) return {};
    const std::vector<std::string> cleared = abort_uploads();
    if (!cleared.empty()) {
      CKPT_TRY(swap([&](RunHead& head) {
        forget_uploads(head, cleared);
        return Status();
      }));
    }
    const RunHead& head = writer_.head();
    const std::set<std::string> listed = head.names();
    for (const std::string& name : CKPT_TRY(files().list(path()))) {
      if (head.is_from_earlier_writer(name) && !listed.contains(name)) CKPT_TRY(files().remove(path() / name));
    }
    return writer_.store().abort_uploads(
        path() / "", [&](const UnfinishedUpload& upload) { return head.is_from_earlier_writer(upload.name); });
  }

  HeadWriter writer_;
  bool just_opened_ = true;
  std::set<std::string> strays_;  // of commits that have failed, and may be listed all the same
  std::mutex mutex_;              // for these two
  Appending log_{kLogName}, events_{kEventsName};
};

}  // namespace

Result<std::unique_ptr<StepStore>> open_bucket_store(FileSystem& outside, const Path& folder) {
  std::shared_ptr<FileSystem> pinned = CKPT_TRY(outside.pin(folder));
  HeadWriter writer = CKPT_TRY(HeadWriter::take_over(*pinned, folder));
  return std::make_unique<BucketStore>(std::move(pinned), folder, std::move(writer));
}

}  // namespace ckpt
