// What every writer fills in: the files to make, as literal bytes and tensors at known offsets, and what they lack.
// Nothing is written until all of it is known.
#pragma once

#include <functional>
#include <string>
#include <vector>

#include "format/file/source.h"
#include "format/io/file_system.h"
#include "format/view/view.h"

namespace ckpt::foreign {

struct Literal {
  std::uint64_t offset;
  std::string bytes;
};

struct Payload {
  std::uint64_t offset;
  View view;
};

// Its parts do not overlap, and what they leave is zero.
struct OutFile {
  std::string name;  // within the folder
  std::uint64_t bytes = 0;
  std::vector<Literal> literals;
  std::vector<Payload> payloads;
  // If set, it is given each payload's CRC-32 and makes the literals that depend on them.
  std::function<std::vector<Literal>(const std::vector<std::uint32_t>& crcs)> frame;

  void append(std::string literal);
  void append(View view);
};

// Why an output is refused that our own reader would refuse with this error.
[[nodiscard]] Error past_own_limit(Error error);

class Export {
 public:
  // The source must outlive this.
  Export(FileSystem& fs, const Source& source);

  [[nodiscard]] FileSystem& fs() const { return fs_; }
  [[nodiscard]] const Catalog& catalog() const { return catalog_; }
  [[nodiscard]] const Manifest& manifest() const { return catalog_.manifest(); }

  // The field then counts as written.
  [[nodiscard]] View field(std::size_t index);

  void add_file(OutFile file) { files_.push_back(std::move(file)); }
  void add_text(std::string name, std::string text);
  // But for those that are excused.
  void add_attachments();
  [[nodiscard]] bool has_file(std::string_view name) const;

  // The data of this storage, or the omitted weights, are then no loss, whatever is written of them.
  void excuse(std::size_t storage) { excused_[storage] = true; }
  void excuse_omitted() { omitted_excused_ = true; }
  void lose(std::string what) { losses_.push_back(std::move(what)); }
  // The excused storages that no file holds: no reason to refuse, but worth a word.
  [[nodiscard]] std::vector<std::string> left_out() const;
  // Those that were named, and every field that no file holds.
  [[nodiscard]] std::vector<std::string> losses() const;

  // The one file, or a folder of them all. It appears durably, and replaces what was there.
  [[nodiscard]] Status write_file(const Path& path, const Work& work) const;
  [[nodiscard]] Status write_folder(const Path& path, const Work& work) const;

 private:
  [[nodiscard]] Status write(const OutFile& planned, File& file, const Path& scratch, const Work& work) const;
  [[nodiscard]] Status fill_folder(const Path& folder, const Work& work) const;

  FileSystem& fs_;
  const Catalog& catalog_;
  std::vector<View> fields_;
  std::vector<bool> written_;  // by field
  std::vector<bool> excused_;
  bool omitted_excused_ = false;
  std::vector<OutFile> files_;
  std::vector<std::string> losses_;
};

}  // namespace ckpt::foreign
