#include "format/io/object_files.h"

#include <array>

#include "format/io/download.h"

namespace ckpt {
namespace {

class ObjectFiles final : public FileSystem, public std::enable_shared_from_this<ObjectFiles> {
 public:
  explicit ObjectFiles(std::shared_ptr<ObjectStore> store) : store_(std::move(store)) {}

  Result<std::unique_ptr<File>> open(const Path& path, Access access) override {
    if (access != Access::read) return lacks(path, "change a part of an object");
    return open_download(store_, path);
  }

  // Some programs mark a folder by an empty object of its name.
  Result<Entry> entry(const Path& path) override {
    const Path whole = canonical_path(path);
    const bool is_bucket = std::distance(whole.begin(), whole.end()) <= 2;
    const Result<StoreReply> object = is_bucket || !path.has_filename() ? fail(Code::NotFound, "") : peek(path);
    if (!object && object.error().code != Code::NotFound) return Failure(object.error());
    if (object && object->object_bytes > 0) return Entry::file;
    const StoreReply below = CKPT_TRY(store_->send({.kind = Kind::list, .path = path / "", .first_only = true}));
    if (is_bucket || !below.names.empty()) return Entry::folder;
    return object ? Entry::file : Entry::none;
  }

  Result<std::vector<std::string>> list(const Path& folder) override {
    std::vector<std::string> names = CKPT_TRY(store_->list(folder));
    if (names.empty()) return at(folder.native(), fail(Code::NotFound, "cannot list: no key starts with this."));
    std::erase_if(names, [](const std::string& name) { return name.empty() || name == "." || name == ".."; });
    return names;
  }

  Status remove(const Path& path) override {
    return store_->send({Kind::remove, path}).map([](const StoreReply&) {});
  }

  std::optional<double> modified(const Path& path) override { return peek(path).value_or(StoreReply()).modified; }

  Status make_folder(const Path&) override { return {}; }
  Status sync_folder(const Path&) override { return {}; }
  Status rename(const Path&, const Path& to) override { return lacks(to, "rename an object"); }
  Status exchange(const Path&, const Path& other) override { return lacks(other, "rename an object"); }
  Result<std::unique_ptr<Lock>> lock(const Path& path) override { return lacks(path, "lock an object"); }
  Result<std::shared_ptr<FileSystem>> pin(const Path&) override { return shared_from_this(); }
  Result<std::shared_ptr<ObjectStore>> store_of(const Path&) override { return store_; }

 private:
  using Kind = StoreRequest::Kind;

  static Failure lacks(const Path& path, std::string_view action) {
    return at(path.native(), fail(Code::UnfitFileSystem, "a store cannot {}. Use a local path here.", action));
  }

  // Unlike HEAD, a GET that is refused says why.
  Result<StoreReply> peek(const Path& path) {
    std::array<std::byte, 1> first{};
    return store_->send({.kind = Kind::get, .path = path, .out = first});
  }

  std::shared_ptr<ObjectStore> store_;
};

}  // namespace

std::shared_ptr<FileSystem> object_files(std::shared_ptr<ObjectStore> store) {
  return std::make_shared<ObjectFiles>(std::move(store));
}

}  // namespace ckpt
