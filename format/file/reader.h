#pragma once

#include <memory>
#include <mutex>
#include <vector>

#include "format/file/frame.h"
#include "format/file/source.h"
#include "format/io/file_system.h"

namespace ckpt {

// What a file's header and manifest say, whatever has become of the rest of it.
struct Head {
  std::shared_ptr<const Catalog> catalog;
  Frame frame;
  Digest digest;
};

[[nodiscard]] Result<Head> read_head(File& file);

// A .ckpt file. Opening reads and checks the header, the manifest and the size, and nothing else. The root is checked
// before any piece, and a piece before read() succeeds.
class Reader final : public Source {
 public:
  [[nodiscard]] static Result<std::unique_ptr<Reader>> open(FileSystem& fs, const Path& path);
  [[nodiscard]] static Result<std::unique_ptr<Reader>> open(std::unique_ptr<File> file);

  [[nodiscard]] const Frame& frame() const { return frame_; }
  [[nodiscard]] Result<Digest> root() const;
  // Once check_index() has passed.
  [[nodiscard]] const Digest& piece_digest(std::uint64_t index) const { return table_[index]; }

  [[nodiscard]] std::string_view format() const override { return "ckpt"; }
  [[nodiscard]] bool has_checksums() const override { return true; }
  [[nodiscard]] Status read(const Piece& piece, std::span<std::byte> out) const override;
  [[nodiscard]] Status check_index() const override;
  [[nodiscard]] std::vector<Error> check_rest(const Work& work) const override;

  // The very bytes of the file, each of them verified.
  [[nodiscard]] Status copy_to(File& out, const Work& work) const;

 private:
  Reader(std::unique_ptr<File> file, std::shared_ptr<const Catalog> catalog, const Frame& frame, const Digest& header);
  [[nodiscard]] Status load_table() const;
  [[nodiscard]] Status check_padding() const;
  [[nodiscard]] Status check_zeros(std::uint64_t begin, std::uint64_t end, std::optional<std::size_t> after) const;

  std::unique_ptr<File> file_;
  Frame frame_;
  Digest header_digest_;

  mutable std::mutex table_mutex_;
  mutable std::optional<Status> table_status_;  // once it is certain: a failure of the system may pass
  mutable std::vector<Digest> table_;           // the root is its last entry
};

}  // namespace ckpt
