#include "format/file/reader.h"

#include <algorithm>
#include <cstring>
#include <new>

#include "format/file/limits.h"
#include "format/file/lookalike.h"
#include "format/io/files.h"

namespace ckpt {
namespace {

// A longer manifest or table is read twice, so that a damaged or excessive one is refused before it takes any memory.
constexpr std::uint64_t kChunkBytes = 4 << 20;

Failure at_offset(std::uint64_t offset, Failure failure) {
  failure.value().offset = offset;
  return failure;
}

Failure truncated(std::uint64_t size, std::uint64_t needed, std::string_view part) {
  return at_offset(
      size, fail(Code::Truncated, "the file is truncated: it has {} bytes, and {} needs {}. Copy or download it again.",
                 with_commas(size), part, with_commas(needed)));
}

Result<Header> read_header(File& file, std::uint64_t size) {
  const std::string start = CKPT_TRY(read_string(file, 0, std::min<std::uint64_t>(size, sizeof(Header))));
  if (start.empty() || !kMagic.starts_with(std::string_view(start).substr(0, kMagic.size()))) {
    return not_a_checkpoint(CKPT_TRY(read_start(file, kSniffBytes)));
  }
  if (size < sizeof(Header)) return truncated(size, sizeof(Header), "its header");
  Header header{};
  std::memcpy(static_cast<void*>(&header), start.data(), sizeof header);
  if (header.manifest_bytes > kMaxManifestBytes) return past_limit(Code::ManifestTooLarge);
  if (size < sizeof(Header) + header.manifest_bytes) {
    return truncated(size, sizeof(Header) + header.manifest_bytes, "its manifest");
  }
  return header;
}

Status check_version(const Header& header) {
  if (header.version == 0) return fail(Code::InvalidVersion, "the file claims format version 0, which does not exist.");
  if (header.version > kVersion) {
    return fail(Code::NewerVersion,
                "the file has format version {}, which is newer than this reader ({}). Upgrade ckpt to read it.",
                header.version.value(), kVersion);
  }
  if ((header.required_features & ~kKnownFeatures) != 0) {
    return fail(Code::NewerFeature,
                "the file needs features ({:#x}) that are newer than this reader. Upgrade ckpt to read it.",
                header.required_features & ~kKnownFeatures);
  }
  return {};
}

// Checks the digest, the version and the limits, holding `chunk_bytes` at a time. Returns the last chunk.
Result<std::string> scan_manifest(File& file, const Header& header, std::uint64_t chunk_bytes) {
  Hasher hasher;
  hasher.add(header.covered());
  LimitScanner limits;
  std::string chunk;
  for (std::uint64_t done = 0; done < header.manifest_bytes; done += chunk.size()) {
    chunk.resize(std::min(chunk_bytes, header.manifest_bytes - done));
    CKPT_TRY(read_exact(file, sizeof(Header) + done, writable_bytes_of(chunk)));
    hasher.add(bytes_of(chunk));
    limits.add(chunk);
  }
  if (hasher.digest() != header.digest) {
    return at_offset(
        0, fail(Code::HeaderDigestMismatch, "the header or the manifest is damaged (bytes 0 to {}). Use another copy.",
                with_commas(sizeof(Header) + header.manifest_bytes)));
  }
  CKPT_TRY(check_version(header));
  CKPT_TRY(limits.verdict());
  return chunk;
}

Result<std::shared_ptr<const Catalog>> read_catalog(File& file, const Header& header) {
  if (header.manifest_bytes > kChunkBytes) CKPT_TRY(scan_manifest(file, header, kChunkBytes));
  try {
    return scan_manifest(file, header, header.manifest_bytes).and_then(decode_manifest).and_then(Catalog::make);
  } catch (const std::bad_alloc&) {
    return fail(Code::OutOfMemory, "there is not enough memory for its manifest of {}.",
                human_bytes(header.manifest_bytes));
  }
}

// Checks the table and the root after it, holding `buffer.size()` digests at a time.
Status scan_table(File& file, const Frame& frame, const Digest& header_digest, std::span<Digest> buffer) {
  Hasher hasher;
  hasher.add(header_digest);
  std::span<Digest> chunk;
  for (std::uint64_t offset = frame.table; offset < frame.file_bytes; offset += chunk.size_bytes()) {
    chunk = buffer.first(std::min<std::uint64_t>(buffer.size(), (frame.file_bytes - offset) / sizeof(Digest)));
    CKPT_TRY(read_exact(file, offset, std::as_writable_bytes(chunk)));
    hasher.add(std::as_bytes(chunk).first(std::min<std::uint64_t>(chunk.size_bytes(), frame.trailer - offset)));
  }
  if (hasher.digest() == chunk.back()) return {};
  return at_offset(
      frame.table,
      fail(Code::RootDigestMismatch,
           "the table of digests is damaged (bytes {} to {}), so no tensor can be verified. Use another copy.",
           with_commas(frame.table), with_commas(frame.file_bytes)));
}

}  // namespace

Result<Head> read_head(File& file) {
  const std::uint64_t size = CKPT_TRY(file.size());
  const Header header = CKPT_TRY(read_header(file, size));
  std::shared_ptr<const Catalog> catalog = CKPT_TRY(read_catalog(file, header));
  const Frame frame = CKPT_TRY(Frame::derive(header.manifest_bytes, *catalog));
  return Head{std::move(catalog), frame, header.digest};
}

Reader::Reader(std::unique_ptr<File> file, std::shared_ptr<const Catalog> catalog, const Frame& frame,
               const Digest& header)
    : Source(std::move(catalog), file->path()), file_(std::move(file)), frame_(frame), header_digest_(header) {}

Result<std::unique_ptr<Reader>> Reader::open(FileSystem& fs, const Path& path) {
  return open(CKPT_TRY(fs.open(path, Access::read)));
}

Result<std::unique_ptr<Reader>> Reader::open(std::unique_ptr<File> file) {
  const std::string path = file->path();
  return at(path, [&]() -> Result<std::unique_ptr<Reader>> {
    const std::uint64_t size = CKPT_TRY(file->size());
    Head head = CKPT_TRY(read_head(*file));
    const Frame& frame = head.frame;
    if (size < frame.file_bytes) {
      Failure failure = truncated(size, frame.file_bytes, "its plan");
      const std::span<const Field> fields = head.catalog->layout().fields();
      const auto cut = std::ranges::find_if(fields, [&](const Field& field) {
        return field.bytes > 0 && frame.payload + field.offset + field.bytes > size;
      });
      if (cut == fields.end()) return failure;
      failure.value().message += say(" The first field lost is {}.", head.catalog->field_title(cut - fields.begin()));
      return Failure(head.catalog->about_field(cut - fields.begin(), std::move(failure)));
    }
    if (size > frame.file_bytes) {
      return at_offset(frame.file_bytes,
                       fail(Code::TrailingBytes, "the file should end after {} bytes, but has {} more appended.",
                            with_commas(frame.file_bytes), with_commas(size - frame.file_bytes)));
    }
    return std::unique_ptr<Reader>(new Reader(std::move(file), std::move(head.catalog), frame, head.digest));
  }());
}

Status Reader::load_table() const {
  const std::uint64_t digests = catalog().piece_count() + 1;
  table_.resize(std::min<std::uint64_t>(digests, kChunkBytes / sizeof(Digest)));
  if (table_.size() < digests) CKPT_TRY(scan_table(*file_, frame_, header_digest_, table_));
  table_.resize(digests);
  return scan_table(*file_, frame_, header_digest_, table_);
}

Status Reader::check_index() const {
  const std::lock_guard lock(table_mutex_);
  if (table_status_) return *table_status_;
  Status loaded = at(path(), load_table());
  if (loaded || fault_of(loaded.error().code) != Fault::system) table_status_ = loaded;
  return loaded;
}

Result<Digest> Reader::root() const {
  CKPT_TRY(check_index());
  return table_.back();
}

Status Reader::read(const Piece& piece, std::span<std::byte> out) const {
  CKPT_TRY(check_index());
  const Field& field = catalog().field(piece.field);
  const std::uint64_t begin = frame_.payload + field.offset;
  const std::uint64_t offset = begin + piece.start;
  Status status = file_->read_part({begin, begin + field.bytes}, offset, out);
  if (status && digest_of(out) == table_[piece.index]) return {};
  Failure failure =
      status ? fail(Code::DigestMismatch, "{} is damaged (bytes {} to {}).", catalog().field_title(piece.field),
                    with_commas(offset), with_commas(offset + out.size()))
             : Failure(std::move(status.error()));
  return Failure(catalog().about_field(piece.field, at(path(), at_offset(offset, std::move(failure)))));
}

Status Reader::check_zeros(std::uint64_t begin, std::uint64_t end, std::optional<std::size_t> after) const {
  const std::string padding = CKPT_TRY(read_string(*file_, begin, end - begin));
  const std::size_t stray = padding.find_first_not_of('\0');
  if (stray == std::string::npos) return {};
  return at_offset(begin + stray,
                   fail(Code::NonZeroPadding, "the padding after {} is damaged (byte {}). Use another copy.",
                        after ? catalog().field_title(*after) : "the manifest", with_commas(begin + stray)));
}

Status Reader::check_padding() const {
  CKPT_TRY(check_zeros(frame_.manifest_end, frame_.payload, std::nullopt));
  const std::span<const Field> fields = catalog().layout().fields();
  const std::size_t gaps = std::max<std::size_t>(fields.size(), 1) - 1;
  return parallel_for(gaps, for_reading(*this, {.threads = 1}), [&](std::uint64_t index, unsigned) {
    const std::uint64_t end = fields[index].offset + fields[index].bytes;
    return check_zeros(frame_.payload + end, frame_.payload + fields[index + 1].offset, index);
  });
}

Status Reader::copy_to(File& out, const Work& work) const {
  CKPT_TRY(check_index());
  CKPT_TRY(at(path(), check_padding()));
  std::string head = CKPT_TRY(read_string(*file_, 0, frame_.manifest_end));
  Header header{};
  std::memcpy(static_cast<void*>(&header), head.data(), sizeof header);
  if (header.digest != header_digest_ ||
      Hasher().add(header.covered()).add(bytes_of(head).subspan(sizeof header)).digest() != header_digest_) {
    return at(path(), fail(Code::HeaderDigestMismatch, "the manifest has changed since the file was opened."));
  }
  head.resize(frame_.payload);
  CKPT_TRY(out.resize(frame_.file_bytes));
  CKPT_TRY(write_all(out, 0, bytes_of(head)));
  Work reading = for_reading(*this, work);
  if (is_url(out.path())) reading.run = 1;  // an upload holds every part that is begun in memory
  std::vector<Arena> stages(std::max(reading.threads, 1U));
  const auto copy_piece = [&](std::uint64_t index, unsigned worker) -> Status {
    if (stages[worker].bytes().empty()) stages[worker] = CKPT_TRY(Arena::allocate(kPieceBytes + 2 * kBlockBytes));
    const Piece piece = catalog().piece(index);
    const std::uint64_t start = catalog().start_of(index);
    const auto padded = stages[worker].bytes().subspan(start % kBlockBytes, catalog().start_of(index + 1) - start);
    CKPT_TRY(read(piece, padded.first(piece.bytes)));
    std::ranges::fill(padded.subspan(piece.bytes), std::byte{0});
    return write_all(out, frame_.payload + start, padded);
  };
  CKPT_TRY(parallel_for(catalog().piece_count(), reading, copy_piece));
  return write_all(out, frame_.table, std::as_bytes(std::span(table_)));
}

std::vector<Error> Reader::check_rest(const Work& /*work*/) const {
  if (const Status padding = at(path(), check_padding()); !padding) return {padding.error()};
  return {};
}

}  // namespace ckpt
