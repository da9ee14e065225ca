#include "tools/edit/patchwork.h"

#include <algorithm>

#include "format/file/reader.h"
#include "format/io/files.h"

namespace ckpt::edit {
namespace {

using MaybeDigest = std::optional<Digest>;

struct Copy {
  std::unique_ptr<File> file;
  std::vector<MaybeDigest> stored;  // its table and then its root, as far as the file has them
  std::vector<MaybeDigest> actual;  // of its pieces
};

std::uint64_t offset_of(const Head& head, const Piece& piece) {
  return head.frame.payload + head.catalog->field(piece.field).offset + piece.start;
}

class PatchedSource final : public Source {
 public:
  PatchedSource(Head head, std::vector<Copy> copies, std::vector<Digest> table)
      : Source(head.catalog, copies.front().file->path()),
        head_(std::move(head)),
        copies_(std::move(copies)),
        table_(std::move(table)) {}

  [[nodiscard]] std::string_view format() const override { return "ckpt"; }

  [[nodiscard]] Status read(const Piece& piece, std::span<std::byte> out) const override {
    const Digest& wanted = table_[piece.index];
    for (const Copy& copy : copies_) {
      if (copy.actual[piece.index] == wanted && read_exact(*copy.file, offset_of(head_, piece), out) &&
          digest_of(out) == wanted)
        return {};
    }
    return Failure(catalog().about_field(
        piece.field, fail(Code::DigestMismatch, "{} is damaged.", catalog().field_title(piece.field))));
  }

 private:
  Head head_;
  std::vector<Copy> copies_;
  std::vector<Digest> table_;
};

Failure stranger(const Copy& copy, const Copy& first) {
  return at(copy.file->path().native(),
            fail(Code::PlanMismatch, "this is another checkpoint, not a copy of {}. Nothing was written.",
                 first.file->path().native()));
}

Result<Head> common_head(const std::vector<Copy>& copies) {
  Result<Head> common = read_head(*copies.front().file);
  for (std::size_t index = 1; index < copies.size(); ++index) {
    Result<Head> head = read_head(*copies[index].file);
    if (head && common && head->digest != common->digest) return stranger(copies[index], copies.front());
    if (head && !common) common = std::move(head);
  }
  return common;
}

Status survey_copy(Copy& copy, const Head& head, const Work& work) {
  const std::uint64_t pieces = head.catalog->piece_count();
  const std::uint64_t size = CKPT_TRY(copy.file->size());
  std::vector<Digest> stored(std::min(pieces + 1, (size - std::min(size, head.frame.table)) / sizeof(Digest)));
  if (read_exact(*copy.file, head.frame.table, std::as_writable_bytes(std::span(stored))))
    copy.stored.assign(stored.begin(), stored.end());
  copy.stored.resize(pieces + 1);
  copy.actual.resize(pieces);
  return for_each_piece(*head.catalog, 0, pieces, work, [&](const Piece& piece, std::span<std::byte> buffer) {
    if (read_exact(*copy.file, offset_of(head, piece), buffer)) copy.actual[piece.index] = digest_of(buffer);
    return Status();
  });
}

// The digest that most tables and pieces agree on. Damage does not agree with anything by chance.
Digest likeliest(const std::vector<Copy>& copies, std::size_t piece, bool tables_first) {
  std::vector<Digest> votes;
  for (const auto kind : {tables_first ? &Copy::stored : &Copy::actual, tables_first ? &Copy::actual : &Copy::stored}) {
    for (const Copy& copy : copies) {
      if (const MaybeDigest& vote = (copy.*kind)[piece]) votes.push_back(*vote);
    }
  }
  const auto winner =
      std::ranges::max_element(votes, {}, [&](const Digest& vote) { return std::ranges::count(votes, vote); });
  return winner == votes.end() ? Digest() : *winner;
}

// The first file's own table, another's, or the likeliest entries: whichever first gives a root that a file stores.
std::optional<std::vector<Digest>> true_table(const std::vector<Copy>& copies, const Head& head) {
  std::vector<Digest> table(head.catalog->piece_count());
  for (std::size_t attempt = 0; attempt < copies.size() + 2; ++attempt) {
    for (std::size_t piece = 0; piece < table.size(); ++piece) {
      table[piece] = attempt < copies.size() ? copies[attempt].stored[piece].value_or(Digest())
                                             : likeliest(copies, piece, attempt == copies.size());
    }
    const Digest root = root_digest(head.digest, table);
    if (std::ranges::any_of(copies, [&](const Copy& copy) { return copy.stored.back() == root; })) return table;
  }
  return std::nullopt;
}

// A copy is a stranger if it vouches for a piece that is not this checkpoint's. The file to be repaired must also show
// that it is this checkpoint, by its header's digest or by any piece; else anything could be "repaired" into a copy.
Status check_kinship(const std::vector<Copy>& copies, const Head& head, const std::vector<Digest>& table) {
  for (const Copy& copy : copies) {
    bool shares = false;
    bool has_pieces = false;
    for (std::size_t piece = 0; piece < table.size(); ++piece) {
      const MaybeDigest& actual = copy.actual[piece];
      if (actual && actual == copy.stored[piece] && actual != table[piece]) {
        return stranger(&copy == &copies.front() ? copies.back() : copy, copies.front());
      }
      shares = shares || actual == table[piece] || copy.stored[piece] == table[piece];
      has_pieces = has_pieces || actual;
    }
    if (shares || &copy != &copies.front() || copies.size() == 1) continue;
    Digest claimed{};
    const bool same_header = read_exact(*copy.file, offsetof(Header, digest), claimed) && claimed == head.digest;
    if (has_pieces || !same_header) return stranger(copies.back(), copy);
  }
  return {};
}

}  // namespace

Result<Patchwork> patch_together(FileSystem& fs, const std::vector<Path>& paths, const Work& work) {
  std::vector<Copy> copies(paths.size());
  std::uint64_t longest = 0;
  for (std::size_t index = 0; index < paths.size(); ++index) {
    copies[index].file = CKPT_TRY(fs.open(paths[index], Access::read));
    longest = std::max(longest, CKPT_TRY(copies[index].file->size()));
  }
  Head head = CKPT_TRY(at(paths.front().native(), common_head(copies)));
  const Failure rootless =
      at(paths.front().native(), fail(Code::RootDigestMismatch,
                                      "the digests at the file's end are lost or damaged, so nothing in it "
                                      "can be verified. Add another copy with --from."));
  if (longest < head.frame.file_bytes) return rootless;
  for (Copy& copy : copies) CKPT_TRY(survey_copy(copy, head, work));
  std::optional<std::vector<Digest>> table = true_table(copies, head);
  if (!table) return rootless;
  CKPT_TRY(check_kinship(copies, head, *table));

  Patchwork patchwork;
  for (std::size_t piece = 0; piece < table->size(); ++piece) {
    const auto has_it = [&](const Copy& copy) { return copy.actual[piece] == (*table)[piece]; };
    if (!has_it(copies.front()) && std::ranges::any_of(copies, has_it))
      patchwork.borrowed.insert(head.catalog->piece(piece).field);
  }
  patchwork.source = std::make_unique<PatchedSource>(std::move(head), std::move(copies), std::move(*table));
  return patchwork;
}

}  // namespace ckpt::edit
