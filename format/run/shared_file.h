// A file that several machines write at once. Network file systems cache whole blocks, so two machines that write parts
// of one can undo each other. The ragged edges of a rank's bytes are therefore sent to one rank for each such block.
#pragma once

#include <mutex>
#include <set>

#include "format/file/frame.h"
#include "format/io/file_system.h"
#include "format/run/ranks.h"

namespace ckpt {

class SharedFile {
 public:
  // `owned` has this rank's pieces, in order. What comes after the payload is left to the leader.
  SharedFile(Ranks& ranks, std::unique_ptr<File> file, const Catalog& catalog, const Frame& frame,
             std::span<const std::uint64_t> owned);

  // Thread-safe.
  [[nodiscard]] Status put(std::uint64_t offset, std::span<const std::byte> bytes);

  // Collective. On return, what every rank has put is durable.
  [[nodiscard]] Status finish();

 private:
  [[nodiscard]] Status write_edges(std::string_view edges);

  Ranks& ranks_;
  std::unique_ptr<File> file_;
  std::uint64_t table_block_;
  std::set<std::uint64_t> edge_blocks_;
  std::mutex mutex_;
  std::map<unsigned, std::string> edges_;
};

}  // namespace ckpt
