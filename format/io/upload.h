#pragma once

#include <condition_variable>
#include <future>
#include <list>
#include <map>

#include "format/io/buffer_pool.h"
#include "format/io/object_store.h"
#include "format/io/progress.h"

namespace ckpt {

// The size of parts that keeps so many bytes within a store's limits.
[[nodiscard]] std::uint64_t part_bytes_for(std::uint64_t bytes, std::uint64_t least);

// An object in the making, which appears at close() or never. Each byte is written once, and roughly in order: a part
// goes up as soon as it is whole, and is in memory until the store has acknowledged it. A small object is one request.
class Upload final : public File {
 public:
  Upload(std::shared_ptr<ObjectStore> store, Path path);
  ~Upload() override;

  [[nodiscard]] const Path& path() const override { return path_; }
  Result<std::uint64_t> size() override;
  Result<std::size_t> read_some(std::uint64_t offset, std::span<std::byte> out) override;
  Result<std::size_t> write_some(std::uint64_t offset, std::span<const std::byte> bytes) override;
  // Before any write. Without it the object ends with the last byte that is written.
  Status resize(std::uint64_t bytes) override;
  // Waits for the parts that are on their way.
  Status sync() override;
  Status close() override;

  // For several processes, in place of resize(). Each writes whole parts, which start at these offsets. The one that
  // gives no ID begins the upload and gets its ID; it then takes the others' parts, and closes it.
  [[nodiscard]] Result<std::string> share(std::vector<std::uint64_t> starts, std::uint64_t bytes,
                                          const std::optional<std::string>& id);
  // After sync().
  [[nodiscard]] std::vector<UploadedPart>& parts() { return parts_; }

 private:
  struct OpenPart {
    BufferPool::Buffer buffer;
    std::uint64_t written = 0;
  };

  Status cut(std::vector<std::uint64_t> starts, std::uint64_t bytes);
  Status begin();
  Status send_part(std::size_t index, const OpenPart& part);
  Status complete();

  std::shared_ptr<ObjectStore> store_;
  Path path_;
  std::vector<std::uint64_t> borders_;  // where each part starts, and the last one ends
  std::uint64_t largest_ = 0;
  bool has_size_ = false;
  TransferProgress progress_{"uploaded"};
  BufferPool pool_;

  std::mutex beginning_;
  std::string id_, tag_;
  bool is_ours_ = false;    // to abort
  bool has_twins_ = false;  // that a lost reply may have left

  std::mutex mutex_;
  std::condition_variable part_ended_;
  std::uint64_t end_ = 0;
  std::map<std::size_t, OpenPart> open_;
  std::vector<UploadedPart> parts_;
  unsigned sending_ = 0;
  Status outcome_;
  std::atomic<bool> given_up_ = false;
  std::list<std::future<void>> senders_;
};

}  // namespace ckpt
