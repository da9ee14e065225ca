// A checkpoint in any format, as a catalog and each field's bytes in pieces. Every command works on this.
#pragma once

#include <functional>
#include <memory>
#include <span>
#include <string>
#include <vector>

#include "format/base/cache.h"
#include "format/base/parallel.h"
#include "format/file/catalog.h"
#include "format/file/state.h"

namespace ckpt {

// How a file's optimizer state was bound to its weights, from most certain to least.
enum class Pairing {
  none,      // there is none, or the format leaves no question
  named,     // by names, the file's or the user's
  inferred,  // by the one order that fits the shapes
  unpaired,  // not at all: the state is there, under numbers
};

[[nodiscard]] std::string_view pairing_name(Pairing pairing);

class Source {
 public:
  virtual ~Source() = default;

  [[nodiscard]] const Catalog& catalog() const { return *catalog_; }
  [[nodiscard]] const std::shared_ptr<const Catalog>& shared_catalog() const { return catalog_; }
  [[nodiscard]] const std::string& path() const { return path_; }  // empty for memory

  [[nodiscard]] virtual std::string_view format() const = 0;

  // Whether read() and the two checks together would notice any damaged byte.
  [[nodiscard]] virtual bool has_checksums() const { return false; }

  // Fills `out`, which has piece.bytes, with row-major, little-endian bytes; moments as f32. Thread-safe.
  // After a failure `out` holds anything.
  [[nodiscard]] virtual Status read(const Piece& piece, std::span<std::byte> out) const = 0;

  // What every read depends on, so that its failure can be told once and not for each piece.
  [[nodiscard]] virtual Status check_index() const { return {}; }
  // What no read covers, such as padding.
  [[nodiscard]] virtual std::vector<Error> check_rest(const Work& /*work*/) const { return {}; }

  // As the manifest records it, so it is the same after a conversion or an edit.
  [[nodiscard]] Pairing pairing() const;
  // If that is unpaired: a sentence that says why.
  [[nodiscard]] virtual std::string why_unpaired() const;

 protected:
  Source(std::shared_ptr<const Catalog> catalog, std::string path)
      : catalog_(std::move(catalog)), path_(std::move(path)) {}

 private:
  std::shared_ptr<const Catalog> catalog_;
  std::string path_;
};

// Fields that lie in memory, such as a State's or a program's own buffers. It never writes to them.
class MemorySource final : public Source {
 public:
  // Fails with PlanMismatch unless each span has its field's size.
  [[nodiscard]] static Result<std::unique_ptr<Source>> make(Manifest manifest, FieldSpans spans);

  [[nodiscard]] std::string_view format() const override { return "memory"; }
  [[nodiscard]] Status read(const Piece& piece, std::span<std::byte> out) const override;

 private:
  MemorySource(std::shared_ptr<const Catalog> catalog, FieldSpans spans)
      : Source(std::move(catalog), ""), spans_(std::move(spans)) {}

  FieldSpans spans_;
};

// With more threads for a source in a store, whose reads mostly wait; and with long runs for a file, since the system
// reads ahead only for a thread that reads in order.
[[nodiscard]] Work for_reading(const Source& source, Work work);

// Which pieces to take, by their index; an empty function takes all.
using PieceFilter = std::function<bool(std::uint64_t piece)>;

// Reads each field straight into its span, in one pass on all threads. An empty span skips its field. After a failure
// the spans hold anything: whoever needs them unchanged calls examine() first.
[[nodiscard]] Status read_fields(const Source& source, const FieldSpans& spans, const Work& work,
                                 const PieceFilter& wanted = {});

// Pieces of one source by their index.
using PieceCache = Cache<std::uint64_t, std::vector<std::byte>>;

// Bytes [start, start + out.size()) of a field. A piece of which only a part is wanted is kept for the next read.
[[nodiscard]] Status read_range(const Source& source, std::size_t field, std::uint64_t start, std::span<std::byte> out,
                                const PieceCache& kept = PieceCache(1));

inline constexpr std::uint64_t kMaxSideFileBytes = std::uint64_t{64} << 20;

// The whole of a small attachment, if the source has it.
[[nodiscard]] Result<std::optional<std::string>> read_side_file(const Source& source, std::string_view name);

// Calls task(piece, buffer) on all threads for the pieces [first, end); `buffer` is the worker's own, of piece.bytes.
[[nodiscard]] Status for_each_piece(const Catalog& catalog, std::uint64_t first, std::uint64_t end, const Work& work,
                                    const std::function<Status(const Piece&, std::span<std::byte> buffer)>& task);

// The digest of a field's piece digests, which is how an omitted weight is known.
[[nodiscard]] Result<Digest> field_digest(const Source& source, std::size_t field, const Work& work);

}  // namespace ckpt
