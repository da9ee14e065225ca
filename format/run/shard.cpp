#include "format/run/shard.h"

#include <algorithm>

#include "format/file/piece_buffer.h"
#include "format/io/files.h"

namespace ckpt {
namespace {

std::string describe_fields(const Catalog& catalog) {
  std::string text;
  for (const Field& field : catalog.layout().fields()) {
    pack(text, field.dtype);
    pack_text(text, shape_text(catalog.plan()[field.storage].shape));
  }
  return text;
}

}  // namespace

Shard::Shard(const Source& whole) : Shard(std::shared_ptr<const Source>(std::shared_ptr<void>(), &whole)) {}

Shard::Shard(std::unique_ptr<Source> whole) : Shard(std::shared_ptr<const Source>(std::move(whole))) {}

Shard::Shard(std::shared_ptr<const Catalog> catalog, std::shared_ptr<const Schedule> schedule, ReadBox read_box)
    : catalog_(std::move(catalog)),
      schedule_(std::move(schedule)),
      first_digests_{schedule_->given.size()},
      read_box_(std::move(read_box)) {
  for (const Schedule::Replica& replica : schedule_->replicas) {
    first_digests_.push_back(first_digests_.back() + units_in(bytes_of_box(replica.box), kPieceBytes));
  }
}

std::size_t Shard::width_of(std::size_t box) const {
  return dtype_width(catalog_->field(schedule_->boxes[box].field).dtype);
}

std::uint64_t Shard::bytes_of_box(std::size_t box) const {
  return (Size::product(schedule_->boxes[box].size) * width_of(box)).saturated();
}

std::size_t Shard::parts() const { return schedule_ ? first_digests_.back() : catalog_->piece_count(); }

std::size_t Shard::bytes_of_part(std::size_t part) const {
  if (!schedule_) return catalog_->piece(part).bytes;
  if (part >= schedule_->given.size()) return sizeof(Digest);
  return schedule_->given[part].range.count * width_of(schedule_->given[part].box);
}

Status Shard::read(std::size_t part, std::span<std::byte> out) const {
  if (read_part_) return read_part_(part, out);
  if (!schedule_) return whole_->read(catalog_->piece(part), out);
  if (part < schedule_->given.size()) {
    const Schedule::Part& given = schedule_->given[part];
    return read_box_(given.box, given.range.first * width_of(given.box), out);
  }
  const std::size_t replica = std::ranges::upper_bound(first_digests_, part) - first_digests_.begin() - 1;
  const std::size_t box = schedule_->replicas[replica].box;
  const std::uint64_t start = (part - first_digests_[replica]) * kPieceBytes;
  thread_local PieceBuffer buffer;
  const std::span<std::byte> bytes = buffer.take(std::min<std::uint64_t>(kPieceBytes, bytes_of_box(box) - start));
  CKPT_TRY(read_box_(box, start, bytes));
  std::ranges::copy(digest_of(bytes), out.begin());
  return {};
}

Shard Shard::through(Read read_part) const {
  Shard other = *this;
  other.whole_ = nullptr;
  other.read_part_ = std::move(read_part);
  return other;
}

Result<Shard> Sharding::shard(Ranks& ranks, std::shared_ptr<const Catalog> catalog, std::vector<Held> boxes,
                              Shard::ReadBox read, std::uint64_t stripe_bytes) {
  const std::string mine = digest_text(digest_of(bytes_of(encode_manifest(catalog->manifest()))));
  CKPT_TRY(check_same(ranks, mine, fail(Code::ReplicaMismatch, "the manifest is not that of rank 0.")));
  std::string fields = describe_fields(*catalog);
  pack(fields, stripe_bytes);
  const bool holds = schedule_ && fields == fields_ && boxes == schedule_->boxes;
  const auto either = [](const std::string& a, const std::string& b) { return std::max(a, b); };
  if (!CKPT_TRY(all_reduce(ranks, holds ? "" : "changed", either)).empty()) {
    schedule_.reset();
    schedule_ =
        std::make_shared<const Schedule>(CKPT_TRY(make_schedule(ranks, *catalog, std::move(boxes), stripe_bytes)));
    fields_ = std::move(fields);
  }
  return Shard(std::move(catalog), schedule_, std::move(read));
}

}  // namespace ckpt
