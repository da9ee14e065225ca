// The one interface to a store of objects, such as S3. Everything above it can run on a simulated store.
//
// An object appears whole and durable, or not at all. A request that fails may have taken effect, or may yet do so.
#pragma once

#include <atomic>
#include <chrono>
#include <functional>

#include "format/io/file_system.h"

namespace ckpt {

inline constexpr std::uint64_t kMostParts = 10'000;
inline constexpr std::uint64_t kMostPartBytes = std::uint64_t{5} << 30;
inline constexpr std::uint64_t kUsualPartBytes = 16 << 20;

struct UploadedPart {
  unsigned number;  // from 1
  std::string etag, checksum;
};

struct UnfinishedUpload {
  std::string name, id;
  double age_seconds;  // by the store's clock
};

struct StoreRequest {
  enum class Kind { get, put, remove, list, begin_upload, put_part, complete_upload, abort_upload, list_uploads };

  Kind kind;
  Path path;                 // for a listing, what the keys start with
  std::uint64_t offset = 0;  // of a range, which fills `out` as far as the object goes
  std::span<std::byte> out;  // if it is empty, the reply has the whole object
  std::span<const std::byte> body;
  // The object must have this ETag, or with an empty one be absent. Otherwise the request fails with AlreadyExists.
  std::optional<std::string> etag;
  std::string upload;  // its ID; or to begin one, a tag that the object will carry
  unsigned part = 0;
  std::span<const UploadedPart> parts;
  std::string page;         // from the reply before
  bool first_only = false;  // of a listing's names
  unsigned attempts = 0;    // if fewer than usual
};

struct StoreReply {
  std::string etag, checksum;
  std::string upload;  // the new one's ID, or the object's tag
  std::string bytes;
  std::uint64_t count = 0, object_bytes = 0;
  std::optional<double> modified;
  std::vector<std::string> names;  // what follows the prefix, up to a slash
  std::vector<UnfinishedUpload> uploads;
  std::string next_page;
  unsigned attempts = 1;
};

// Thread-safe.
class ObjectStore {
 public:
  struct Settings {
    unsigned attempts = 12;
    std::chrono::duration<double> first_pause{0.1};  // each later one is twice as long, up to 20 s
    std::uint64_t part_bytes = kUsualPartBytes;      // the least
    unsigned parts_at_once = 8;
  };

  explicit ObjectStore(const Settings& given) : settings(given) {}
  virtual ~ObjectStore() = default;

  // Tries again after a failure that may pass. Every error is a fault of the system, and has the path.
  // Once a request has used up its attempts, later ones get two until the store answers again.
  [[nodiscard]] Result<StoreReply> send(const StoreRequest& request);

  // Of all pages. A folder's name has no slash.
  [[nodiscard]] Result<std::vector<std::string>> list(const Path& folder);
  // Aborts those of the uploads whose keys start with `prefix` that are `unwanted`. Some stores find only an exact key.
  [[nodiscard]] Status abort_uploads(const Path& prefix, const std::function<bool(const UnfinishedUpload&)>& unwanted);

  const Settings settings;

 private:
  // Fails with Interrupted if another attempt may succeed, and with NotFound for a key or an upload that is not there.
  [[nodiscard]] virtual Result<StoreReply> attempt(const StoreRequest& request, unsigned number) = 0;

  std::atomic<bool> is_down_ = false, has_told_ = false;
};

// No writer takes so long.
[[nodiscard]] inline bool is_abandoned(const UnfinishedUpload& upload) { return upload.age_seconds > 24 * 3600; }

}  // namespace ckpt
