#include "format/file/source.h"

#include <algorithm>
#include <array>

#include "format/file/pairing.h"
#include "format/file/piece_buffer.h"
#include "format/io/file_system.h"

namespace ckpt {
namespace {

Status check_count(const Catalog& catalog, const FieldSpans& spans) {
  const std::size_t fields = catalog.layout().fields().size();
  if (spans.size() == fields) return {};
  return fail(Code::PlanMismatch, "there are {} buffers for {} fields.", spans.size(), fields);
}

Status check_size(const Catalog& catalog, std::size_t field, std::span<const std::byte> span) {
  if (span.size() == catalog.field(field).bytes) return {};
  return Failure(catalog.about_field(
      field, fail(Code::PlanMismatch, "{} has {} bytes, but its buffer has {}.", catalog.field_title(field),
                  with_commas(catalog.field(field).bytes), with_commas(span.size()))));
}

}  // namespace

std::string_view pairing_name(Pairing pairing) {
  return std::array{"none", "named", "inferred", "unpaired"}.at(static_cast<std::size_t>(pairing));
}

Pairing Source::pairing() const { return pairing_of(catalog()); }

std::string Source::why_unpaired() const {
  return "the optimizer state is unpaired: it is stored by position, as PyTorch wrote it.";
}

Result<std::unique_ptr<Source>> MemorySource::make(Manifest manifest, FieldSpans spans) {
  std::shared_ptr<const Catalog> catalog = CKPT_TRY(Catalog::make(std::move(manifest)));
  CKPT_TRY(check_count(*catalog, spans));
  for (std::size_t field = 0; field < spans.size(); ++field) CKPT_TRY(check_size(*catalog, field, spans[field]));
  return std::unique_ptr<Source>(new MemorySource(std::move(catalog), std::move(spans)));
}

Status MemorySource::read(const Piece& piece, std::span<std::byte> out) const {
  std::ranges::copy(spans_[piece.field].subspan(piece.start, piece.bytes), out.begin());
  return {};
}

Work for_reading(const Source& source, Work work) {
  constexpr unsigned kRemoteReaders = 16;
  constexpr unsigned kRunPieces = 64;
  if (is_url(source.path())) {
    work.threads = std::max(work.threads, kRemoteReaders);
  } else if (!source.path().empty()) {
    work.run = kRunPieces;
  }
  return work;
}

Status read_fields(const Source& source, const FieldSpans& spans, const Work& work, const PieceFilter& wanted) {
  const Catalog& catalog = source.catalog();
  CKPT_TRY(check_count(catalog, spans));
  for (std::size_t field = 0; field < spans.size(); ++field) {
    if (!spans[field].empty()) CKPT_TRY(check_size(catalog, field, spans[field]));
  }
  return parallel_for(catalog.piece_count(), for_reading(source, work), [&](std::uint64_t index, unsigned) {
    const Piece piece = catalog.piece(index);
    if (spans[piece.field].empty() || (wanted && !wanted(index))) return Status();
    return source.read(piece, spans[piece.field].subspan(piece.start, piece.bytes));
  });
}

Status read_range(const Source& source, std::size_t field, std::uint64_t start, std::span<std::byte> out,
                  const PieceCache& kept) {
  const Catalog& catalog = source.catalog();
  const std::uint64_t field_bytes = catalog.field(field).bytes;
  if (start > field_bytes || out.size() > field_bytes - start) {
    return Failure(catalog.about_field(field, fail(Code::PlanMismatch, "{} has only {} bytes.",
                                                   catalog.field_title(field), with_commas(field_bytes))));
  }
  return for_each_unit(kPieceBytes, start, out, [&](std::uint64_t index, std::uint64_t skip, auto part) -> Status {
    const Piece piece = catalog.piece(catalog.first_piece(field) + index);
    if (part.size() == piece.bytes) return source.read(piece, part);
    const auto held = CKPT_TRY(kept.get(piece.index, [&] {
      std::vector<std::byte> bytes(piece.bytes);
      return source.read(piece, bytes).map([&] { return std::move(bytes); });
    }));
    std::copy_n(held->data() + skip, part.size(), part.data());
    return {};
  });
}

Result<std::optional<std::string>> read_side_file(const Source& source, std::string_view name) {
  const std::optional<std::size_t> field = source.catalog().find(name);
  if (!field) return std::nullopt;
  const std::uint64_t bytes = source.catalog().field(*field).bytes;
  if (bytes > kMaxSideFileBytes) {
    return at(source.path(),
              fail(Code::FileTooLarge, "its {} is past the limit of {}.", name, human_bytes(kMaxSideFileBytes)));
  }
  std::string text(bytes, '\0');
  CKPT_TRY(read_range(source, *field, 0, std::as_writable_bytes(std::span(text))));
  return text;
}

Status for_each_piece(const Catalog& catalog, std::uint64_t first, std::uint64_t end, const Work& work,
                      const std::function<Status(const Piece&, std::span<std::byte> buffer)>& task) {
  constexpr unsigned kMaxWorkers = 64;  // bounds the buffers; no storage device needs more
  const Work bounded{std::clamp(work.threads, 1U, kMaxWorkers), work.poll, work.run};
  std::vector<PieceBuffer> buffers(bounded.threads);
  return parallel_for(end - first, bounded, [&](std::uint64_t index, unsigned worker) {
    const Piece piece = catalog.piece(first + index);
    return task(piece, buffers[worker].take(piece.bytes));
  });
}

Result<Digest> field_digest(const Source& source, std::size_t field, const Work& work) {
  const std::uint64_t first = source.catalog().first_piece(field);
  const std::uint64_t end = source.catalog().first_piece(field + 1);
  std::vector<Digest> digests(end - first);
  CKPT_TRY(for_each_piece(
      source.catalog(), first, end, for_reading(source, work), [&](const Piece& piece, std::span<std::byte> buffer) {
        return source.read(piece, buffer).map([&] { digests[piece.index - first] = digest_of(buffer); });
      }));
  return digest_of(std::as_bytes(std::span(digests)));
}

}  // namespace ckpt
