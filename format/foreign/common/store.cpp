#include "format/foreign/common/store.h"

#include <libdeflate.h>

#include <algorithm>

#include "format/file/catalog.h"
#include "format/file/limits.h"
#include "format/file/lookalike.h"
#include "format/io/files.h"

namespace ckpt::foreign {

std::uint32_t crc32(std::uint32_t so_far, std::span<const std::byte> bytes) {
  return bytes.empty() ? so_far : libdeflate_crc32(so_far, bytes.data(), bytes.size());
}

Status StoredBlob::check_crc() const {
  const std::uint64_t at_once = is_url(store_.path(window.input)) ? 8 * kPieceBytes : kPieceBytes / 4;
  std::vector<std::byte> buffer(std::min(window.bytes, at_once));
  std::uint32_t crc = 0;
  for (std::uint64_t done = 0; done < window.bytes; done += buffer.size()) {
    buffer.resize(std::min<std::uint64_t>(buffer.size(), window.bytes - done));
    CKPT_TRY(store_.read(window, done, buffer));
    crc = crc32(crc, buffer);
  }
  if (crc == crc_) return {};
  Failure damage = fail(Code::DigestMismatch, "{} does not match its CRC-32 (bytes {} to {}). Use another copy.", label,
                        with_commas(window.offset), with_commas(window.offset + window.bytes));
  damage.value().offset = window.offset;
  return at(store_.path(window.input).native(), std::move(damage));
}

Status StoredBlob::verify() const {
  if (!crc_) return {};
  const std::lock_guard lock(mutex_);
  if (!checked_) {
    Status verdict = check_crc();
    if (!verdict && verdict.error().code != Code::DigestMismatch) return verdict;
    if (!verdict) damage_ = std::make_unique<Error>(std::move(verdict.error()));
    checked_ = true;
  }
  return damage_ ? Failure(*damage_) : Status();
}

Status StoredBlob::read(std::uint64_t offset, std::span<std::byte> out) const {
  CKPT_TRY(verify());
  return store_.read(window, offset, out);
}

Result<Window> Store::add_file(const Path& path) {
  const InputId id = inputs_.size();
  inputs_.push_back({.path = path});
  const auto opened = CKPT_TRY(file(id));
  inputs_[id].bytes = CKPT_TRY((*opened)->size());
  return Window{id, 0, inputs_[id].bytes};
}

Window Store::add_input(std::shared_ptr<const Blob> bytes) {
  const std::uint64_t size = bytes->size();
  inputs_.push_back({.bytes = size, .held = std::move(bytes)});
  return {inputs_.size() - 1, 0, size};
}

BlobPtr Store::add_blob(const Window& window, std::string label, std::optional<std::uint32_t> crc) {
  return blobs_.emplace_back(std::make_shared<StoredBlob>(*this, window, std::move(label), crc));
}

Result<TensorId> Store::add_tensor(View view) {
  const std::size_t rank = view.shape.size();
  if (rank > kMaxRank) return past_limit(Code::RankTooLarge);
  if (!(Size::product(view.shape) * dtype_width(view.dtype)).get()) {
    return fail(Code::ByteCountOverflow, "no tensor can have the shape {}.", shape_text(view.shape));
  }
  for (const View::Part& part : view.parts) {
    bool inside = part.shape.size() == rank && part.strides.size() == rank && part.origin.size() == rank;
    for (std::size_t axis = 0; inside && axis < rank; ++axis) {
      inside = (Size(part.origin[axis]) + part.shape[axis]).at_most(view.shape[axis]);
    }
    if (!inside ||
        !(reach_of(part.shape, part.strides, part.offset) * dtype_width(view.dtype)).at_most(part.blob->size())) {
      const auto* stored = dynamic_cast<const StoredBlob*>(part.blob.get());
      return fail(Code::MalformedFile,
                  "a view of shape {} and strides {} is out of bounds: {} has {} bytes. Use another copy of the file.",
                  shape_text(part.shape), shape_text(part.strides), stored != nullptr ? stored->label : "its data",
                  with_commas(part.blob->size()));
    }
  }
  tensors_.push_back(std::move(view));
  return tensors_.size() - 1;
}

Result<TensorId> Store::add_dense(const Window& window, DType dtype, const Shape& shape) {
  return add_tensor(dense_view(add_blob(window, "its data"), dtype, shape));
}

std::uint64_t Store::input_bytes() const {
  Size total = 0;
  for (const Input& input : inputs_) total = total + input.bytes;
  return total.saturated();
}

Result<std::shared_ptr<const std::unique_ptr<File>>> Store::file(InputId input) const {
  return files_.get(input, [&] { return fs_.open(inputs_[input].path, Access::read); });
}

Status Store::read(const Window& window, std::uint64_t offset, std::span<std::byte> out) const {
  if (!(Size(offset) + out.size()).at_most(window.bytes)) {
    return at(path(window.input).native(),
              fail(Code::Truncated, "the file is truncated: more should follow byte {}. Copy or download it again.",
                   with_commas(window.offset + window.bytes)));
  }
  if (const auto& held = inputs_[window.input].held) return held->read(window.offset + offset, out);
  const auto opened = CKPT_TRY(file(window.input));
  return (*opened)->read_part({window.offset, window.offset + window.bytes}, window.offset + offset, out);
}

Result<std::string> Store::read(const Window& window, std::uint64_t offset, std::uint64_t bytes) const {
  // A length past the window's end is refused without being allocated.
  const bool fits = (Size(offset) + bytes).at_most(window.bytes);
  std::string text(fits ? bytes : 1, '\0');
  CKPT_TRY(read(window, fits ? offset : window.bytes, writable_bytes_of(text)));
  return text;
}

Result<std::string> Store::sniff(const Window& window) const {
  return read(window, 0, std::min<std::uint64_t>(window.bytes, kSniffBytes));
}

}  // namespace ckpt::foreign
