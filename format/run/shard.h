// What one rank has of a checkpoint that is to be saved.
#pragma once

#include <functional>
#include <memory>

#include "format/io/object_store.h"
#include "format/run/schedule.h"

namespace ckpt {

// A save reads it in parts of at most a piece, each once unless the save is tried again.
class Shard {
 public:
  using Read = std::function<Status(std::size_t part, std::span<std::byte> out)>;
  // Fills `out` with the row-major bytes of one of the rank's boxes, from byte `start` on. Thread-safe.
  using ReadBox = std::function<Status(std::size_t box, std::uint64_t start, std::span<std::byte> out)>;

  // All of a checkpoint, for a process on its own. Its parts are its pieces.
  Shard(const Source& whole);
  Shard(std::unique_ptr<Source> whole);
  // Its parts are the schedule's `given`, and then a digest for each piece's worth of each replica.
  Shard(std::shared_ptr<const Catalog> catalog, std::shared_ptr<const Schedule> schedule, ReadBox read_box);

  [[nodiscard]] const Catalog& catalog() const { return *catalog_; }
  // Null for a whole checkpoint.
  [[nodiscard]] const Schedule* schedule() const { return schedule_.get(); }
  // Null for any other.
  [[nodiscard]] const Source* whole() const { return whole_.get(); }

  [[nodiscard]] std::size_t parts() const;
  [[nodiscard]] std::size_t bytes_of_part(std::size_t part) const;
  // A replica's digests are the parts from first_digest(replica) up to first_digest(replica + 1).
  [[nodiscard]] std::size_t first_digest(std::size_t replica) const { return first_digests_[replica]; }
  // Thread-safe.
  [[nodiscard]] Status read(std::size_t part, std::span<std::byte> out) const;

  // The same shard, whose parts come from that function.
  [[nodiscard]] Shard through(Read read_part) const;

 private:
  explicit Shard(std::shared_ptr<const Source> whole) : catalog_(whole->shared_catalog()), whole_(std::move(whole)) {}
  [[nodiscard]] std::size_t width_of(std::size_t box) const;
  [[nodiscard]] std::uint64_t bytes_of_box(std::size_t box) const;

  std::shared_ptr<const Catalog> catalog_;
  std::shared_ptr<const Source> whole_;
  std::shared_ptr<const Schedule> schedule_;
  std::vector<std::size_t> first_digests_;
  ReadBox read_box_;
  Read read_part_;
};

// For a shard that is to be saved there.
[[nodiscard]] inline std::uint64_t stripe_bytes_for(const Path& path) { return is_url(path) ? kUsualPartBytes : 0; }

// Makes this rank's shards. It keeps its schedule for as long as no rank's boxes change.
class Sharding {
 public:
  // Collective. Every rank's catalog must have the same manifest. A shard that is to be uploaded needs `stripe_bytes`.
  [[nodiscard]] Result<Shard> shard(Ranks& ranks, std::shared_ptr<const Catalog> catalog, std::vector<Held> boxes,
                                    Shard::ReadBox read, std::uint64_t stripe_bytes = 0);

 private:
  std::string fields_;  // the dtypes, shapes and stripes that the schedule is for
  std::shared_ptr<const Schedule> schedule_;
};

}  // namespace ckpt
