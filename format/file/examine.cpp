#include "format/file/examine.h"

#include <map>
#include <mutex>

#include "format/file/piece_buffer.h"

namespace ckpt {
namespace {

// For each field, the error of its lowest piece, and how many pieces had one.
class FirstByField {
 public:
  void add(const Piece& piece, Error error) {
    const std::lock_guard lock(mutex_);
    Tally& tally = tallies_[piece.field];
    if (tally.pieces++ == 0 || piece.index < tally.first_piece) {
      tally.first_piece = piece.index;
      tally.error = std::move(error);
    }
  }

  [[nodiscard]] std::vector<Error> errors(const std::string& path) const {
    std::vector<Error> errors;
    for (const auto& [field, tally] : tallies_) {
      Error& error = errors.emplace_back(at(path, Failure(tally.error)).value());
      if (tally.pieces > 1) error.message += say(" {} of its pieces are affected.", with_commas(tally.pieces));
    }
    return errors;
  }

 private:
  struct Tally {
    std::uint64_t first_piece = 0;
    std::uint64_t pieces = 0;
    Error error{};
  };
  std::mutex mutex_;
  std::map<std::size_t, Tally> tallies_;
};

}  // namespace

Status Examination::verdict() const {
  if (!damage.empty()) return Failure(damage.front());
  if (!unhealthy.empty()) return Failure(unhealthy.front());
  return {};
}

Result<Examination> examine(const Source& source, const HealthCheck& check, const Work& work,
                            const MomentsCheck& check_moments, const PieceFilter& wanted) {
  if (const Status index = source.check_index(); !index) return Examination{.damage = {index.error()}};
  const Catalog& catalog = source.catalog();
  FirstByField damage;
  FirstByField unhealthy;
  FirstByField warnings;
  const auto passes = [&](const Piece& piece, std::optional<Finding> finding) {
    if (finding) (finding->warning ? warnings : unhealthy).add(piece, std::move(finding->error));
    return !finding;
  };
  const auto is_sound = [&](const Piece& piece, std::span<std::byte> bytes) {
    Status read = source.read(piece, bytes);
    if (!read) damage.add(piece, std::move(read.error()));
    return read && (!check || passes(piece, check(catalog, piece, bytes)));
  };
  const Work reading = for_reading(source, work);
  CKPT_TRY(
      for_each_piece(catalog, 0, catalog.piece_count(), reading, [&](const Piece& piece, std::span<std::byte> bytes) {
        if (wanted && !wanted(piece.index)) return Status();
        // To be judged together, the second moment is read with the first. It is the next field, and has as many
        // pieces.
        const FieldKind kind = check_moments ? catalog.field(piece.field).kind : FieldKind::data;
        const bool sound = kind != FieldKind::second_moment && is_sound(piece, bytes);
        if (kind != FieldKind::first_moment) return Status();
        thread_local PieceBuffer buffer;
        const std::span<std::byte> second = buffer.take(piece.bytes);
        const Piece twin = catalog.piece(catalog.first_piece(piece.field + 1) + piece.start / kPieceBytes);
        if (is_sound(twin, second) && sound) passes(piece, check_moments(piece, bytes, second));
        return Status();
      }));
  Examination found{damage.errors(source.path()), unhealthy.errors(source.path()), warnings.errors(source.path())};
  if (wanted && !wanted(0)) return found;
  for (Error& error : source.check_rest(work)) found.damage.push_back(std::move(error));
  return found;
}

}  // namespace ckpt
