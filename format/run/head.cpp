#include "format/run/head.h"

#include <algorithm>
#include <boost/algorithm/string/classification.hpp>
#include <boost/algorithm/string/split.hpp>

#include "format/base/cache.h"
#include "format/base/json_value.h"
#include "format/io/files.h"
#include "format/io/object_store.h"
#include "format/run/marker_json.h"

namespace ckpt {
namespace {

constexpr std::uint64_t kHeadVersion = 1;
constexpr std::uint64_t kMostTextBytes = 64 << 20;

struct ObjectOrigin {
  std::string run;
  std::uint64_t generation;
};

std::optional<ObjectOrigin> origin_of_object(const std::string& name) {
  std::vector<std::string> words;
  boost::split(words, name, boost::is_any_of(".-"));
  if (words.size() != 5 || words[1].size() != 16 || !from_hex(words[1]) || !parse_count(words[2]) ||
      !parse_count(words[3]) || (words[4] != "ckpt" && words[4] != "txt") ||
      name.find_first_of("/\0", 0, 2) != name.npos) {
    return std::nullopt;
  }
  return ObjectOrigin{words[1], *parse_count(words[2])};
}

Json markers_json(const std::vector<Marker>& markers) {
  Json list = Json::array();
  for (const Marker& marker : markers) list.push_back(marker_json(marker));
  return list;
}

// These throw at whatever does not fit.
std::uint64_t count_in(const Json& number) { return number.get_ref<const Json::number_unsigned_t&>(); }

std::vector<Marker> markers_in(const Json& list, const Retention& retention) {
  std::vector<Marker> markers;
  for (const Json& entry : list.get_ref<const Json::array_t&>()) {
    markers.push_back(marker_in(entry).value());
    markers.back().retention = retention;
  }
  return markers;
}

RunHead head_in(const Json& object) {
  RunHead head{object.at("run"), count_in(object.at("generation")), object.at("writer"), count_in(object.at("swap")),
               count_in(object.at("counter"))};
  head.steps = markers_in(object.at("steps"), retention_in(object));
  head.aside = markers_in(object.at("aside"), {});
  head.rolled_back = markers_in(object.at("rolled_back"), {});
  object.at("uploads").get_to(head.uploads);
  for (const auto& [name, entry] : object.at("texts").get_ref<const Json::object_t&>()) {
    ListedText& text = head.texts[name];
    text.tail = entry.at("tail");
    for (const Json& segment : entry.at("segments").get_ref<const Json::array_t&>()) {
      text.segments.push_back({segment.at("file"), count_in(segment.at("bytes"))});
    }
  }
  return head;
}

// A writer deletes what a head lists, so it must list nothing but the run's own.
bool is_consistent(const RunHead& head) {
  const auto is_its_own = [&](const std::string& name) {
    const std::optional<ObjectOrigin> origin = origin_of_object(name);
    return origin && origin->run == head.run;
  };
  return is_object_name(object_name("a.txt", head, 0)) && std::ranges::all_of(head.names(), is_its_own) &&
         std::ranges::adjacent_find(head.steps, std::greater_equal(), &Marker::step) == head.steps.end();
}

class TextFile final : public ReadOnlyFile {
 public:
  TextFile(FileSystem& fs, Path path, ListedText text) : fs_(fs), path_(std::move(path)), text_(std::move(text)) {
    for (const ListedText::Segment& segment : text_.segments) starts_.push_back(starts_.back() + segment.bytes);
  }

  [[nodiscard]] const Path& path() const override { return path_; }
  Result<std::uint64_t> size() override { return starts_.back() + text_.tail.size(); }

  Result<std::size_t> read_some(std::uint64_t offset, std::span<std::byte> out) override {
    const std::size_t index = std::ranges::upper_bound(starts_, offset) - starts_.begin() - 1;
    offset -= starts_[index];
    if (index == text_.segments.size()) {
      return offset < text_.tail.size() ? text_.tail.copy(reinterpret_cast<char*>(out.data()), out.size(), offset) : 0;
    }
    const ListedText::Segment& segment = text_.segments[index];
    const auto file =
        CKPT_TRY(files_.get(index, [&] { return fs_.open(folder_of(path_) / segment.file, Access::read); }));
    return (*file)->read_some(offset, out.first(std::min<std::uint64_t>(out.size(), segment.bytes - offset)));
  }

 private:
  FileSystem& fs_;
  Path path_;
  ListedText text_;
  std::vector<std::uint64_t> starts_{0};
  Cache<std::size_t, std::unique_ptr<File>> files_{1};
};

}  // namespace

std::uint64_t ListedText::size() const {
  std::uint64_t bytes = tail.size();
  for (const Segment& segment : segments) bytes += segment.bytes;
  return bytes;
}

std::set<std::string> RunHead::names() const {
  std::set<std::string> all(uploads.begin(), uploads.end());
  for (const std::vector<Marker>* markers : {&steps, &aside, &rolled_back}) {
    for (const Marker& marker : *markers) all.insert(marker.file);
  }
  for (const auto& [name, text] : texts) {
    for (const ListedText::Segment& segment : text.segments) all.insert(segment.file);
  }
  return all;
}

bool RunHead::is_from_earlier_writer(const std::string& name) const {
  const std::optional<ObjectOrigin> origin = origin_of_object(name);
  return origin && origin->run == run && origin->generation < generation;
}

std::string object_name(const Path& usual, const RunHead& head, std::uint64_t number) {
  return fmt::format("{}.{}-{}-{}{}", usual.stem().native(), head.run, head.generation, number,
                     usual.extension().native());
}

bool is_object_name(const std::string& name) { return origin_of_object(name).has_value(); }

std::string encode_run_head(const RunHead& head) {
  Json object{{"version", kHeadVersion}, {"run", head.run},   {"generation", head.generation},
              {"writer", head.writer},   {"swap", head.swap}, {"counter", head.counter}};
  if (!head.steps.empty()) add_retention(object, head.steps.back().retention);
  object["steps"] = markers_json(head.steps);
  object["aside"] = markers_json(head.aside);
  object["rolled_back"] = markers_json(head.rolled_back);
  object["uploads"] = head.uploads;
  object["texts"] = Json::object();
  for (const auto& [name, text] : head.texts) {
    Json segments = Json::array();
    for (const ListedText::Segment& one : text.segments) segments.push_back({{"file", one.file}, {"bytes", one.bytes}});
    object["texts"][name] = {{"segments", std::move(segments)}, {"tail", text.tail}};
  }
  return object.dump() + "\n";
}

Result<RunHead> decode_run_head(std::string_view text) {
  try {
    const Json object = parse_json(text, kRunHeadName) ? Json::parse(text) : Json();  // within the limits
    if (count_in(object.at("version")) > kHeadVersion) {
      return fail(Code::NewerVersion, "a newer ckpt has written this run. Upgrade ckpt to read it.");
    }
    if (RunHead head = head_in(object); is_consistent(head)) return head;
  } catch (const Json::exception&) {
  } catch (const std::bad_optional_access&) {
  }
  return fail(
      Code::MalformedRunFile,
      "the run's head is damaged, or this is another program's file. The steps beside it are whole checkpoints: "
      "go on from one in a new place.");
}

Result<std::optional<RunHead>> read_run_head(FileSystem& fs, const Path& folder) {
  const Path path = folder / kRunHeadName;
  const std::shared_ptr<ObjectStore> store = CKPT_TRY(fs.store_of(path));
  const Result<StoreReply> reply =
      store ? store->send({StoreRequest::Kind::get, path})
            : read_whole(fs, path, 1 << 30).map([](std::string text) { return StoreReply{.bytes = std::move(text)}; });
  if (!reply && reply.error().code == Code::NotFound) return std::nullopt;
  if (!reply) return Failure(reply.error());
  RunHead head = CKPT_TRY(at(path.native(), decode_run_head(reply->bytes)));
  head.etag = reply->etag;
  return head;
}

std::unique_ptr<File> open_listed_text(FileSystem& fs, const Path& path, ListedText text) {
  return std::make_unique<TextFile>(fs, path, std::move(text));
}

Result<std::unique_ptr<File>> open_text(FileSystem& fs, const Path& path) {
  if (is_url(path) || CKPT_TRY(fs.entry(folder_of(path) / kRunHeadName)) == Entry::file) {
    if (std::optional<RunHead> head = CKPT_TRY(read_run_head(fs, folder_of(path)))) {
      const auto text = head->texts.find(path.filename());
      return text != head->texts.end() ? open_listed_text(fs, path, std::move(text->second)) : nullptr;
    }
  }
  return CKPT_TRY(fs.entry(path)) == Entry::file ? fs.open(path, Access::read) : nullptr;
}

Result<std::optional<std::string>> read_text(FileSystem& fs, const Path& path) {
  const std::unique_ptr<File> file = CKPT_TRY(open_text(fs, path));
  if (!file) return std::nullopt;
  return read_whole(*file, kMostTextBytes);
}

}  // namespace ckpt
