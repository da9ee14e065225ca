// A store in memory. It promises only what specs/run.md assumes of a real one.
#pragma once

#include <map>
#include <mutex>

#include "format/io/files.h"
#include "format/io/object_files.h"

namespace ckpt::testing {

// What the store holds, as a value.
struct Bucket {
  struct Object {
    std::string bytes, tag, etag;
  };
  struct Unfinished {
    std::string key, tag;
    std::map<unsigned, std::string> parts;
  };
  std::map<std::string, Object> objects;
  std::map<std::string, Unfinished> uploads;
  unsigned uploads_begun = 0;
  std::uint64_t least_part_bytes = 0;
  bool finds_uploads_by_prefix = false;
  bool has_rewritten = false;  // another object than a head, with other bytes

  static std::string etag_of(const std::string& bytes) { return std::to_string(std::hash<std::string>()(bytes)); }

  Result<StoreReply> apply(const StoreRequest& request) {
    using Kind = StoreRequest::Kind;
    const std::string& key = request.path.native();
    const std::string body(reinterpret_cast<const char*>(request.body.data()), request.body.size());
    if (request.etag && *request.etag != (objects.contains(key) ? objects[key].etag : "")) {
      return fail(objects.contains(key) ? Code::AlreadyExists : Code::NotFound, "the condition has failed.");
    }
    const bool needs_upload =
        request.kind == Kind::put_part || request.kind == Kind::complete_upload || request.kind == Kind::abort_upload;
    if (needs_upload && !uploads.contains(request.upload)) return fail(Code::NotFound, "no such upload.");
    switch (request.kind) {
      case Kind::get:
        return get(request);
      case Kind::put:
        return put(key, {body});
      case Kind::remove:
        objects.erase(key);
        break;
      case Kind::begin_upload:
        uploads[std::to_string(++uploads_begun)] = {key, request.upload};
        return StoreReply{.upload = std::to_string(uploads_begun)};
      case Kind::put_part:
        return StoreReply{etag_of(uploads[request.upload].parts[request.part] = body)};
      case Kind::complete_upload:
        return complete(request);
      case Kind::abort_upload:
        uploads.erase(request.upload);
        break;
      case Kind::list:
      case Kind::list_uploads:
        return list(request);
    }
    return StoreReply();
  }

 private:
  Result<StoreReply> get(const StoreRequest& request) {
    if (!objects.contains(request.path)) return fail(Code::NotFound, "no such object.");
    const Object& object = objects[request.path];
    StoreReply reply{.etag = object.etag, .upload = object.tag, .object_bytes = object.bytes.size()};
    if (request.out.empty()) reply.bytes = object.bytes;
    reply.count = object.bytes.copy(reinterpret_cast<char*>(request.out.data()), request.out.size(), request.offset);
    return reply;
  }

  StoreReply put(const std::string& key, const Object& object) {
    has_rewritten |= !key.ends_with(".json") && objects.contains(key) && objects[key].bytes != object.bytes;
    objects[key] = object;
    return {objects[key].etag = etag_of(object.bytes)};
  }

  Result<StoreReply> complete(const StoreRequest& request) {
    Unfinished& upload = uploads[request.upload];
    std::string bytes;
    for (const UploadedPart& part : request.parts) {
      const std::string& one = upload.parts[part.number];
      if (etag_of(one) != part.etag || (one.size() < least_part_bytes && &part != &request.parts.back())) {
        return fail(Code::IoError, "part {} is wrong or too small.", part.number);
      }
      bytes += one;
    }
    const StoreReply reply = put(request.path, {bytes, upload.tag});
    uploads.erase(request.upload);
    return reply;
  }

  // In pages of five.
  [[nodiscard]] StoreReply list(const StoreRequest& request) const {
    const std::string& prefix = request.path.native();
    StoreReply reply;
    if (request.kind == StoreRequest::Kind::list_uploads) {
      for (const auto& [id, upload] : uploads) {
        if (finds_uploads_by_prefix ? upload.key.starts_with(prefix) : upload.key == prefix) {
          reply.uploads.push_back({upload.key.substr(prefix.size()), id});
        }
      }
      return reply;
    }
    for (auto one = objects.upper_bound(request.page); one != objects.end() && reply.next_page.empty(); ++one) {
      if (!one->first.starts_with(prefix)) continue;
      reply.names.push_back(one->first.substr(prefix.size(), one->first.find('/', prefix.size()) - prefix.size()));
      if (reply.names.size() == 5) reply.next_page = one->first;
    }
    return reply;
  }
};

// One client's way to a store.
class SimulatedStore final : public ObjectStore {
 public:
  using Carry = std::function<Result<StoreReply>(const StoreRequest&)>;
  static constexpr unsigned kAttempts = 3;

  SimulatedStore(Carry carry, std::uint64_t part_bytes, unsigned parts_at_once)
      : ObjectStore({kAttempts, {}, part_bytes, parts_at_once}), carry_(std::move(carry)) {}

 private:
  Result<StoreReply> attempt(const StoreRequest& request, unsigned) override { return carry_(request); }

  Carry carry_;
};

// A store that any number of threads use, and that works.
struct SharedBucket : Bucket {
  std::mutex mutex;
  std::vector<StoreRequest> requests;  // their spans are only for their sizes

  std::shared_ptr<FileSystem> files(std::uint64_t part_bytes) {
    least_part_bytes = part_bytes;
    const auto carry = [this](const StoreRequest& request) {
      const std::lock_guard lock(mutex);
      requests.push_back(request);
      return apply(request);
    };
    return object_files(std::make_shared<SimulatedStore>(carry, part_bytes, 4));
  }
};

}  // namespace ckpt::testing
