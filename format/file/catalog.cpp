#include "format/file/catalog.h"

#include <algorithm>

#include "format/file/manifest_rules.h"
#include "format/layout/checked.h"

namespace ckpt {

Result<std::shared_ptr<const Catalog>> Catalog::make(Manifest manifest) {
  Names names = CKPT_TRY(check_manifest(manifest));
  auto layout = Layout::derive(manifest.plan);
  if (!layout) return Failure(layout.error().explain(manifest.plan));
  return std::shared_ptr<const Catalog>(new Catalog(std::move(manifest), std::move(names), std::move(*layout)));
}

Catalog::Catalog(Manifest manifest, Names names, Layout layout)
    : manifest_(std::move(manifest)), names_(std::move(names)), layout_(std::move(layout)), first_piece_{0} {
  for (const Field& each : layout_.fields()) {
    first_piece_.push_back(first_piece_.back() + units_in(each.bytes, kPieceBytes));
  }
}

std::optional<std::size_t> Catalog::find(std::string_view name) const {
  const auto found = names_.find(name);
  if (found == names_.end() || found->second >= plan().size()) return std::nullopt;
  return found->second;
}

Result<std::size_t> Catalog::find_field(std::string_view name, FieldKind kind) const {
  const std::optional<std::size_t> storage = find(name);
  if (!storage) {
    return about(name, names_.contains(name)
                           ? fail(Code::NoSuchField, "{} was omitted: only its digest is stored.", name)
                           : fail(Code::NoSuchField, "no storage is named {}.", name));
  }
  if (const std::optional<std::size_t> index = layout_.find(*storage, kind)) return *index;
  return about(name,
               fail(Code::NoSuchField, "{} has no moments: its role is {}.", name, role_name(plan()[*storage].role)));
}

Piece Catalog::piece(std::uint64_t index) const {
  const auto owner = static_cast<std::size_t>(std::ranges::upper_bound(first_piece_, index) - first_piece_.begin() - 1);
  const std::uint64_t start = (index - first_piece_[owner]) * kPieceBytes;
  return {index, owner, start, std::min<std::uint64_t>(kPieceBytes, field(owner).bytes - start)};
}

std::uint64_t Catalog::start_of(std::uint64_t index) const {
  if (index == piece_count()) return layout_.extent();
  const Piece found = piece(index);
  return field(found.field).offset + found.start;
}

std::string Catalog::field_title(std::size_t field) const {
  const FieldKind kind = layout_.fields()[field].kind;
  const std::string& name = storage_of(field).name;
  return kind == FieldKind::data ? name : fmt::format("{} of {}", field_kind_name(kind), name);
}

Error Catalog::about_field(std::size_t field, Failure failure) const {
  Error error = std::move(failure.value());
  error.name = storage_of(field).name;
  error.field = field_kind_name(layout_.fields()[field].kind);
  return error;
}

}  // namespace ckpt
