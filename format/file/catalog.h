#pragma once

#include <memory>
#include <optional>
#include <string_view>
#include <unordered_map>
#include <vector>

#include "format/file/manifest.h"
#include "format/layout/layout.h"

namespace ckpt {

inline constexpr std::size_t kPieceBytes = std::size_t{1} << 20;

// A field is cut into pieces of kPieceBytes from its own start; the last may be shorter, and an empty field has none.
struct Piece {
  std::uint64_t index;  // among all pieces, in the order of the fields
  std::size_t field;    // index in Layout::fields()
  std::uint64_t start;  // within the field
  std::size_t bytes;
};

// A manifest that has passed every rule, with its layout, its names and its pieces. Immutable.
class Catalog {
 public:
  [[nodiscard]] static Result<std::shared_ptr<const Catalog>> make(Manifest manifest);
  Catalog(const Catalog&) = delete;

  [[nodiscard]] const Manifest& manifest() const { return manifest_; }
  [[nodiscard]] const Plan& plan() const { return manifest_.plan; }
  [[nodiscard]] const Layout& layout() const { return layout_; }
  [[nodiscard]] const Field& field(std::size_t index) const { return layout_.fields()[index]; }
  [[nodiscard]] const Storage& storage_of(std::size_t index) const { return plan()[field(index).storage]; }

  // The storage with this name or alias; never an omitted weight.
  [[nodiscard]] std::optional<std::size_t> find(std::string_view name) const;
  // The index of its field, or NoSuchField with the reason.
  [[nodiscard]] Result<std::size_t> find_field(std::string_view name, FieldKind kind) const;

  [[nodiscard]] std::uint64_t piece_count() const { return first_piece_.back(); }
  [[nodiscard]] Piece piece(std::uint64_t index) const;
  // Where a piece starts in the payload; for the one past the last, where the payload ends.
  [[nodiscard]] std::uint64_t start_of(std::uint64_t index) const;
  // A field's pieces are first_piece(field) up to first_piece(field + 1).
  [[nodiscard]] std::uint64_t first_piece(std::size_t field) const { return first_piece_[field]; }

  // "h.0.ln_1.bias" or "second-moment of h.0.ln_1.bias".
  [[nodiscard]] std::string field_title(std::size_t field) const;
  // The failure's error, with the field's name and kind filled in.
  [[nodiscard]] Error about_field(std::size_t field, Failure failure) const;

 private:
  // Into the manifest's own strings, which do not move with it. Omitted weights count on after the storages.
  using Names = std::unordered_map<std::string_view, std::size_t>;
  Catalog(Manifest manifest, Names names, Layout layout);

  Manifest manifest_;
  Names names_;
  Layout layout_;
  std::vector<std::uint64_t> first_piece_;
};

}  // namespace ckpt
