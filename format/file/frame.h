// The fixed parts of a .ckpt file, and where its sections lie (specs/format.md).
//
//   header | manifest | zeros to a multiple of 4096 | payload | a digest for each piece | root digest
#pragma once

#include <array>
#include <boost/endian/arithmetic.hpp>
#include <cstddef>
#include <span>
#include <string_view>

#include "format/file/catalog.h"

namespace ckpt {

// The high byte, the line ending and the control byte show a transfer in text mode at once.
inline constexpr std::string_view kMagic(
    "\x89"
    "CKPT\r\n\x1a");
inline constexpr std::uint32_t kVersion = 1;
// The required features of specs/format.md.
inline constexpr std::uint32_t kPairedTreeFeature = 1U << 1;
inline constexpr std::uint32_t kTrainerArithmeticFeature = 1U << 2;
inline constexpr std::uint32_t kAccelerateFeature = 1U << 3;
inline constexpr std::uint32_t kRotaryScalingFeature = 1U << 4;
inline constexpr std::uint32_t kTrainerPrecisionFeature = 1U << 5;
inline constexpr std::uint32_t kKnownFeatures = kPairedTreeFeature | kTrainerArithmeticFeature | kAccelerateFeature |
                                                kRotaryScalingFeature | kTrainerPrecisionFeature;
inline constexpr std::uint64_t kPayloadAlignment = 4096;

struct Header {
  std::array<char, 8> magic;
  boost::endian::little_uint32_t version;
  boost::endian::little_uint32_t required_features;
  boost::endian::little_uint64_t manifest_bytes;
  Digest digest;  // of covered(), then the manifest

  [[nodiscard]] std::span<const std::byte> covered() const {
    return std::as_bytes(std::span(this, 1)).first(sizeof(Header) - sizeof(Digest));
  }
};
static_assert(sizeof(Header) == 40 && alignof(Header) == 1);

// Offsets in the file.
struct Frame {
  std::uint64_t manifest_end;
  std::uint64_t payload;
  std::uint64_t table;
  std::uint64_t trailer;
  std::uint64_t file_bytes;

  // Fails with FileTooLarge from 2^63 bytes on.
  [[nodiscard]] static Result<Frame> derive(std::uint64_t manifest_bytes, const Catalog& catalog);
};

[[nodiscard]] Digest root_digest(const Digest& header_digest, std::span<const Digest> table);

}  // namespace ckpt
