#include "format/run/shared_file.h"

#include "format/io/files.h"
#include "format/run/schedule.h"

namespace ckpt {

SharedFile::SharedFile(Ranks& ranks, std::unique_ptr<File> file, const Catalog& catalog, const Frame& frame,
                       std::span<const std::uint64_t> owned)
    : ranks_(ranks), file_(std::move(file)), table_block_(frame.table / kBlockBytes), edge_blocks_{table_block_} {
  const auto border_before = [&](std::uint64_t piece) {
    const std::uint64_t offset = frame.payload + catalog.start_of(piece);
    if (offset % kBlockBytes != 0) edge_blocks_.insert(offset / kBlockBytes);
  };
  for (std::size_t index = 0; index < owned.size(); ++index) {
    if (index == 0 || owned[index - 1] + 1 != owned[index]) border_before(owned[index]);
    if (index + 1 == owned.size() || owned[index] + 1 != owned[index + 1]) border_before(owned[index] + 1);
  }
}

Status SharedFile::put(std::uint64_t offset, std::span<const std::byte> bytes) {
  for (std::size_t count = 0; !bytes.empty(); offset += count, bytes = bytes.subspan(count)) {
    const std::uint64_t block = offset / kBlockBytes;
    const std::uint64_t next = *edge_blocks_.lower_bound(block);  // the table's is the last
    count = std::min<std::uint64_t>(bytes.size(), (next == block ? next + 1 : next) * kBlockBytes - offset);
    if (next != block) {
      CKPT_TRY(write_all(*file_, offset, bytes.first(count)));
      continue;
    }
    const std::lock_guard lock(mutex_);
    std::string& letter = edges_[block == table_block_ ? 0 : scattered(block) % ranks_.size()];
    pack(letter, offset);
    pack_text(letter, {reinterpret_cast<const char*>(bytes.data()), count});
  }
  return {};
}

Status SharedFile::write_edges(std::string_view edges) {
  while (!edges.empty()) {
    const auto offset = unpack<std::uint64_t>(edges);
    CKPT_TRY(write_all(*file_, offset, bytes_of(unpack_text(edges))));
  }
  CKPT_TRY(file_->sync());
  return file_->close();
}

Status SharedFile::finish() {
  const std::string edges = CKPT_TRY(all_to_all(ranks_, edges_));
  return agree(ranks_, write_edges(edges));
}

}  // namespace ckpt
