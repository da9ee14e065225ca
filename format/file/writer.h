// A catalog and its pieces as a .ckpt file. Equal manifests and field bits give equal files, on any number of threads
// and writers. format/run/commit.h makes a durable file of them.
#pragma once

#include <map>
#include <mutex>

#include "format/file/examine.h"
#include "format/file/frame.h"
#include "format/io/file_system.h"

namespace ckpt {

struct Written {
  std::uint64_t file_bytes;
  Digest root;
  std::optional<Error> unhealthy;      // the first such finding; the file is written all the same
  std::vector<Error> buffer_warnings;  // see buffers.h
};

// Reads each piece once, lowest first. A piece is hashed, judged and written from one private copy, so the file agrees
// with its digests whatever happens to the source meanwhile. One writer begins a file, any number write its pieces, and
// one ends it.
class Writer {
 public:
  using Put = std::function<Status(std::uint64_t offset, std::span<const std::byte> bytes)>;
  using Read = std::function<Status(const Piece& piece, std::span<std::byte> out)>;  // as Source::read

  // The catalog and the check must outlive it.
  [[nodiscard]] static Result<std::unique_ptr<Writer>> make(const Catalog& catalog, Read read, const HealthCheck& check,
                                                            const Work& work);

  [[nodiscard]] const Frame& frame() const { return frame_; }
  // Of all pieces. Those that others have written are for the caller to fill in.
  [[nodiscard]] std::span<Digest> table() { return table_; }
  // The root counts only once the table is whole. The findings are those of this writer's pieces.
  [[nodiscard]] Written outcome() const;

  // Gives the file its size, its header and its manifest.
  [[nodiscard]] Status begin(File& file) const;
  // Each piece goes with the padding that follows it. They must be in order.
  [[nodiscard]] Status write_pieces(const Put& put, std::span<const std::uint64_t> pieces);
  // Writes the table and the root.
  [[nodiscard]] Status end(File& file) const;

  // The next attempt takes what it can from the file of one that failed, since the source may have moved on. That file
  // shrinks as the new one grows, so the two need the room of one.
  void salvage_from(std::unique_ptr<File> failed);

 private:
  struct PieceFinding {
    std::uint64_t piece;
    Error error;
  };

  Writer(const Catalog& catalog, Read read, const HealthCheck& check, const Work& work);

  [[nodiscard]] Status write_batch(const Put& put, std::uint64_t first, std::uint64_t end, std::span<std::byte> stage);
  [[nodiscard]] Status fetch(const Piece& piece, std::span<std::byte> bytes);
  [[nodiscard]] bool salvage(const Piece& piece, std::span<std::byte> bytes);
  void judge(const Piece& piece, std::span<const std::byte> bytes);

  const Catalog& catalog_;
  Read read_;
  const HealthCheck& check_;
  Work work_;
  Frame frame_{};
  Digest header_digest_{};
  std::string head_;           // all that comes before the payload
  std::vector<Arena> stages_;  // by thread
  std::vector<Digest> table_;
  std::vector<std::uint8_t> hashed_;  // by piece; bytes, since threads set neighbours
  std::vector<std::unique_ptr<File>> failed_files_;

  std::mutex mutex_;
  std::map<std::uint64_t, std::vector<std::byte>> unwritten_;  // the pieces of the writes that failed
  std::optional<PieceFinding> unhealthy_;
  std::map<std::size_t, PieceFinding> warnings_;  // the first of each field
};

}  // namespace ckpt
