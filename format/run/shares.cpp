#include "format/run/shares.h"

#include <algorithm>
#include <array>

#include "format/layout/checked.h"

namespace ckpt {

std::vector<OwnedPiece> share_pieces(const Plan& plan, const Layout& layout, unsigned ranks) {
  const auto class_of = [&](const Field& field) {
    return plan[field.storage].role == Role::trainable ? static_cast<std::size_t>(field.kind) : 3;
  };
  std::array<std::uint64_t, 4> total{};
  for (const Field& field : layout.fields()) total.at(class_of(field)) += field.bytes;

  std::array<std::uint64_t, 4> passed{};
  std::vector<OwnedPiece> pieces;
  for (std::size_t index = 0; index < layout.fields().size(); ++index) {
    const Field& field = layout.fields()[index];
    const std::size_t kind = class_of(field);
    for (std::uint64_t start = 0; start < field.bytes; start += kPieceBytes) {
      const std::size_t bytes = std::min<std::uint64_t>(kPieceBytes, field.bytes - start);
      const std::uint64_t middle = passed.at(kind) + start + bytes / 2;
      const auto owner = static_cast<unsigned>(middle / units_in(total.at(kind), ranks));
      pieces.push_back({{pieces.size(), index, start, bytes}, owner});
    }
    passed.at(kind) += field.bytes;
  }
  return pieces;
}

PieceFilter own_pieces(const Catalog& catalog, const Ranks& ranks) {
  std::vector<bool> own;
  for (const OwnedPiece& piece : share_pieces(catalog.plan(), catalog.layout(), ranks.size())) {
    own.push_back(piece.owner == ranks.rank());
  }
  own.push_back(ranks.leads());
  return [own = std::move(own)](std::uint64_t piece) { return own[piece]; };
}

std::vector<Held> own_boxes(const Catalog& catalog, const Ranks& ranks) {
  std::vector<Held> boxes;
  for (const OwnedPiece& piece : share_pieces(catalog.plan(), catalog.layout(), ranks.size())) {
    const Field& field = catalog.field(piece.field);
    if (field.kind != FieldKind::data && piece.owner != ranks.rank()) continue;
    const std::size_t width = dtype_width(field.dtype);
    if (boxes.empty() || boxes.back().field != piece.field)
      boxes.push_back({{piece.field, {piece.start / width}, {0}}});
    boxes.back().size[0] += piece.bytes / width;
  }
  return boxes;
}

Status spread_pieces(Ranks& ranks, const State& state, std::span<const OwnedPiece> pieces) {
  if (ranks.size() == 1) return {};
  // Neighbours of one owner travel together, with the padding between them.
  std::vector<Ranks::Message> runs;
  for (std::size_t at = 0; at < pieces.size(); ++at) {
    const OwnedPiece& piece = pieces[at];
    const Field& field = state.layout().fields()[piece.field];
    std::span<std::byte> bytes = state.bytes(field.storage, field.kind).subspan(piece.start, piece.bytes);
    if (at > 0 && pieces[at - 1].owner == piece.owner && pieces[at - 1].index + 1 == piece.index) {
      runs.back().bytes = {runs.back().bytes.data(), bytes.data() + bytes.size()};
    } else {
      runs.push_back({piece.owner, bytes});
    }
  }
  std::vector<Ranks::Message> sends;
  std::vector<Ranks::Message> receives;
  for (const Ranks::Message& run : runs) {
    if (run.peer != ranks.rank()) receives.push_back(run);
    // Each starts with its neighbour, so that not all send to one rank at once.
    for (unsigned step = 1; run.peer == ranks.rank() && step < ranks.size(); ++step) {
      sends.push_back({(run.peer + step) % ranks.size(), run.bytes});
    }
  }
  return ranks.exchange(sends, receives);
}

}  // namespace ckpt
