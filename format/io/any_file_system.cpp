// Hands each call to the disk or to a store, by its path.
#include <boost/algorithm/string/predicate.hpp>
#include <boost/algorithm/string/trim.hpp>

#include "format/io/object_files.h"
#include "format/io/s3.h"

namespace ckpt {
namespace {

bool is_s3_url(const Path& path) { return boost::istarts_with(path.native(), "s3:/"); }

Result<std::shared_ptr<FileSystem>> home_of(const Path& path) {
  if (!is_url(path)) return std::shared_ptr<FileSystem>(std::shared_ptr<void>(), &posix_file_system());
  if (is_s3_url(path)) return at(path.native(), connect_to_s3()).map(object_files);
  return at(path.native(), fail(Code::UnfitFileSystem,
                                "of all URLs only s3://BUCKET/KEY is known. For a store that speaks S3's protocol, "
                                "use that form and set AWS_ENDPOINT_URL."));
}

class AnyFileSystem final : public FileSystem {
 public:
  Result<std::unique_ptr<File>> open(const Path& path, Access access) override {
    return CKPT_TRY(home_of(path))->open(path, access);
  }
  Result<Entry> entry(const Path& path) override { return CKPT_TRY(home_of(path))->entry(path); }
  Result<std::vector<std::string>> list(const Path& folder) override { return CKPT_TRY(home_of(folder))->list(folder); }
  Status make_folder(const Path& path) override { return CKPT_TRY(home_of(path))->make_folder(path); }
  Status rename(const Path& from, const Path& to) override { return CKPT_TRY(home_of(to))->rename(from, to); }
  Status remove(const Path& path) override { return CKPT_TRY(home_of(path))->remove(path); }
  Status sync_folder(const Path& folder) override { return CKPT_TRY(home_of(folder))->sync_folder(folder); }
  Status exchange(const Path& one, const Path& other) override { return CKPT_TRY(home_of(one))->exchange(one, other); }
  Result<std::unique_ptr<Lock>> lock(const Path& path) override { return CKPT_TRY(home_of(path))->lock(path); }
  Result<std::unique_ptr<Lock>> lock_shared(const Path& path) override {
    return CKPT_TRY(home_of(path))->lock_shared(path);
  }
  Result<std::shared_ptr<FileSystem>> pin(const Path& folder) override {
    return CKPT_TRY(home_of(folder))->pin(folder);
  }
  Result<std::shared_ptr<ObjectStore>> store_of(const Path& path) override {
    return CKPT_TRY(home_of(path))->store_of(path);
  }

  void copy_permissions(const Path& from, const Path& to) override {
    if (!is_url(to)) posix_file_system().copy_permissions(from, to);
  }
  bool is_locked(const Path& path) override { return !is_url(path) && posix_file_system().is_locked(path); }
  bool is_link(const Path& path) override { return !is_url(path) && posix_file_system().is_link(path); }
  std::optional<double> modified(const Path& path) override {
    const Result<std::shared_ptr<FileSystem>> home = home_of(path);
    return home ? (*home)->modified(path) : std::nullopt;
  }
};

}  // namespace

bool is_url(const Path& path) {
  const std::string_view text = path.native();
  const std::size_t colon = text.find("://");
  return is_s3_url(path) ||
         (colon != text.npos && colon > 0 &&
          boost::all(text.substr(0, colon), boost::is_alnum(std::locale::classic()) || boost::is_any_of(" \t\"'")));
}

Path absolute_path(const Path& path) { return is_url(path) ? path : std::filesystem::absolute(path); }

Path canonical_path(const Path& path) {
  std::error_code ignored;
  const std::string text =
      is_url(path)
          ? "s3://" + boost::trim_left_copy_if(path.string().substr(path.native().find('/')), boost::is_any_of("/"))
          : std::filesystem::weakly_canonical("." / path, ignored).string();
  return text == "/" ? text : boost::trim_right_copy_if(text, boost::is_any_of("/"));
}

FileSystem& any_file_system() {
  static AnyFileSystem one;
  return one;
}

}  // namespace ckpt
