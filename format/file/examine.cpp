#include "format/file/examine.h"

#include <map>
#include <mutex>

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

Result<Examination> examine(const Source& source, const HealthCheck& check, const Work& work) {
  if (const Status index = source.check_index(); !index) return Examination{.damage = {index.error()}};
  const Catalog& catalog = source.catalog();
  FirstByField damage;
  FirstByField unhealthy;
  FirstByField warnings;
  CKPT_TRY(for_each_piece(catalog, 0, catalog.piece_count(), work, [&](const Piece& piece, std::span<std::byte> bytes) {
    if (Status read = source.read(piece, bytes); !read) {
      damage.add(piece, std::move(read.error()));
    } else if (std::optional<Finding> finding = check ? check(catalog, piece, bytes) : std::nullopt) {
      (finding->warning ? warnings : unhealthy).add(piece, std::move(finding->error));
    }
    return Status();
  }));
  Examination found{damage.errors(source.path()), unhealthy.errors(source.path()), warnings.errors(source.path())};
  for (Error& error : source.check_rest(work)) found.damage.push_back(std::move(error));
  return found;
}

}  // namespace ckpt
