#include "format/run/assembler.h"

#include <algorithm>
#include <cstring>
#include <numeric>

#include "format/file/piece_buffer.h"

namespace ckpt {
namespace {

constexpr std::uint64_t kLapBytes = std::uint64_t{1} << 30;
constexpr std::uint64_t kLapRounds = kLapBytes / (2 * kRoundBytes);

// A piece as its parts are put into it. Only if they overlap does it keep track of what it has.
class Canvas {
 public:
  Canvas(std::span<std::byte> out, bool overlaps) : out_(out), painted_(overlaps ? out.size() : 0) {}

  // False if some of the bytes were there already, and were others.
  bool paint(std::size_t start, std::span<const std::byte> bytes) {
    bool same = true;
    if (painted_.empty()) std::memcpy(out_.data() + start, bytes.data(), bytes.size());
    for (std::size_t index = 0; !painted_.empty() && index < bytes.size(); ++index) {
      if (!painted_[start + index]) out_[start + index] = bytes[index];
      painted_[start + index] = true;
      same = same && out_[start + index] == bytes[index];
    }
    return same;
  }

 private:
  std::span<std::byte> out_;
  std::vector<bool> painted_;
};

}  // namespace

Assembler::Assembler(Ranks& ranks, const Shard& shard) : ranks_(ranks), shard_(shard) {
  const Schedule* schedule = shard.schedule();
  if (schedule == nullptr) {
    owned_.resize(shard.catalog().piece_count());
    std::iota(owned_.begin(), owned_.end(), 0);
    return;
  }
  for (std::size_t index = 0; index < schedule->given.size(); ++index) {
    const Schedule::Part& part = schedule->given[index];
    if (part.owner != part.sender) rounds_[part.round].sends[part.owner].push_back(index);
  }
  places_.resize(schedule->incoming.size());
  for (std::size_t index = 0; index < schedule->incoming.size(); ++index) {
    const Schedule::Part& part = schedule->incoming[index];
    if (owned_.empty() || owned_.back() != part.piece) {
      owned_.push_back(part.piece);
      (schedule->stripes.empty() ? local_ : rounds_[part.round].pieces).push_back(part.piece);
    }
    if (part.owner == part.sender) continue;
    Round& round = rounds_[part.round];
    round.receives[part.sender].push_back(index);
    if (local_.empty() || local_.back() != part.piece) continue;
    local_.pop_back();
    round.pieces.push_back(part.piece);
  }
}

std::size_t Assembler::bytes_of_incoming(std::size_t index) const {
  const Schedule::Incoming& part = shard_.schedule()->incoming[index];
  return part.range.count * dtype_width(shard_.catalog().field(part.shape.field).dtype);
}

Status Assembler::read_own(const Schedule::Part& part, std::span<std::byte> out) const {
  const std::vector<Schedule::Part>& given = shard_.schedule()->given;
  const auto key = [](const Schedule::Part& one) { return std::pair(one.piece, one.box); };
  return shard_.read(std::ranges::lower_bound(given, key(part), {}, key) - given.begin(), out);
}

Status Assembler::read(const Piece& piece, std::span<std::byte> out) const {
  if (shard_.schedule() == nullptr) return shard_.read(piece.index, out);
  const Catalog& catalog = shard_.catalog();
  const std::vector<Schedule::Incoming>& incoming = shard_.schedule()->incoming;
  const std::span parts(std::ranges::lower_bound(incoming, piece.index, {}, &Schedule::Part::piece),
                        std::ranges::upper_bound(incoming, piece.index, {}, &Schedule::Part::piece));
  std::size_t total = 0;
  for (const Schedule::Incoming& part : parts) total += bytes_of_incoming(&part - incoming.data());
  Canvas canvas(out, total > out.size());
  for (const Schedule::Incoming& part : parts) {
    const std::size_t index = &part - incoming.data();
    const std::size_t size = bytes_of_incoming(index);
    const Placement placement(catalog, part.shape);
    const bool is_own = part.sender == part.owner;
    if (const auto start = placement.dense_start(piece, part.range); start && is_own && total == out.size()) {
      CKPT_TRY(read_own(part, out.subspan(*start, size)));
      continue;
    }
    thread_local PieceBuffer buffer;
    if (is_own) CKPT_TRY(read_own(part, buffer.take(size)));
    const std::span<const std::byte> bytes =
        is_own ? buffer.take(size) : std::span(inbox_).subspan(places_[index], size);
    bool same = true;
    placement.for_each_run(piece, part.range, [&](std::size_t in_piece, std::size_t in_range, std::size_t count) {
      same = canvas.paint(in_piece, bytes.subspan(in_range, count)) && same;
    });
    if (same || !part.compared) continue;
    Error error = catalog.about_field(
        piece.field, fail(Code::ReplicaMismatch, "the shard of {} on rank {} differs from another that it overlaps.",
                          catalog.field_title(piece.field), part.sender));
    error.rank = part.sender;
    return Failure(std::move(error));
  }
  return {};
}

Status Assembler::exchange(const Round& round, const Work& work, Status& mine) {
  std::vector<std::pair<std::size_t, std::size_t>> outgoing;  // each part, with its place in the outbox
  // One message for each peer.
  const auto lay_out = [](const auto& by_peer, std::vector<std::byte>& box, const auto& place) {
    std::vector<std::size_t> ends{0};
    for (const auto& [peer, parts] : by_peer) {
      ends.push_back(ends.back());
      for (const std::size_t part : parts) ends.back() += place(part, ends.back());
    }
    box.resize(std::max(box.size(), ends.back()));
    std::vector<Ranks::Message> messages;
    for (const auto& [peer, parts] : by_peer) {
      const std::size_t start = ends[messages.size()];
      messages.push_back({peer, std::span(box).subspan(start, ends[messages.size() + 1] - start)});
    }
    return messages;
  };
  const auto sends = lay_out(round.sends, outbox_, [&](std::size_t part, std::size_t place) {
    outgoing.emplace_back(part, place);
    return shard_.bytes_of_part(part);
  });
  const auto receives = lay_out(round.receives, inbox_, [&](std::size_t part, std::size_t place) {
    places_[part] = place;
    return bytes_of_incoming(part);
  });
  const auto fetch = [&](std::uint64_t index, unsigned) {
    const auto [part, place] = outgoing[index];
    return shard_.read(part, std::span(outbox_).subspan(place, shard_.bytes_of_part(part)));
  };
  if (mine) mine = parallel_for(outgoing.size(), work, fetch);
  return ranks_.exchange(sends, receives);
}

Status Assembler::write(Writer& writer, const Writer::Put& put, const Work& work) {
  const Schedule* schedule = shard_.schedule();
  if (schedule == nullptr) return writer.write_pieces(put, owned_);
  const std::uint64_t laps = units_in(schedule->most_bytes, kLapBytes);
  for (std::uint64_t lap = 0; lap < laps; ++lap) {
    const std::size_t first = local_.size() * lap / laps;
    const std::size_t end = local_.size() * (lap + 1) / laps;
    CKPT_TRY(agree(ranks_, writer.write_pieces(put, std::span(local_).subspan(first, end - first))));
  }
  auto next = rounds_.begin();
  for (std::uint64_t first = 0; first < schedule->rounds; first += kLapRounds) {
    Status mine;
    for (; next != rounds_.end() && next->first < first + kLapRounds; ++next) {
      CKPT_TRY(exchange(next->second, work, mine));
      if (mine) mine = writer.write_pieces(put, next->second.pieces);
    }
    CKPT_TRY(agree(ranks_, mine));
  }
  return join_digests(writer);
}

Status Assembler::join_digests(Writer& writer) const {
  std::string message;
  for (const std::uint64_t piece : owned_) {
    pack(message, piece);
    pack(message, writer.table()[piece]);
  }
  message = CKPT_TRY(reduce(ranks_, std::move(message)));
  for (std::string_view rest = message; !rest.empty();) {
    const auto piece = unpack<std::uint64_t>(rest);
    writer.table()[piece] = unpack<Digest>(rest);
  }
  return {};
}

}  // namespace ckpt
