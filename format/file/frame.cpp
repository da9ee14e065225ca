#include "format/file/frame.h"

#include <limits>

#include "format/file/limits.h"
#include "format/layout/checked.h"

namespace ckpt {

Result<Frame> Frame::derive(std::uint64_t manifest_bytes, const Catalog& catalog) {
  if (manifest_bytes > kMaxManifestBytes) return past_limit(Code::ManifestTooLarge);
  const std::uint64_t manifest_end = sizeof(Header) + manifest_bytes;
  const std::uint64_t payload = units_in(manifest_end, kPayloadAlignment) * kPayloadAlignment;
  const Size table = Size(payload) + catalog.layout().extent();
  const Size trailer = table + Size(catalog.piece_count()) * sizeof(Digest);
  const Size end = trailer + sizeof(Digest);
  if (!end.at_most(std::numeric_limits<std::int64_t>::max())) {
    return fail(Code::FileTooLarge, "the plan needs a file of 2^63 bytes or more.");
  }
  return Frame{manifest_end, payload, table.saturated(), trailer.saturated(), end.saturated()};
}

Digest root_digest(const Digest& header_digest, std::span<const Digest> table) {
  return Hasher().add(header_digest).add(std::as_bytes(table)).digest();
}

}  // namespace ckpt
