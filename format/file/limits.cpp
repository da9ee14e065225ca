#include "format/file/limits.h"

namespace ckpt {
namespace {

constexpr std::uint64_t packed(std::string_view eight_bytes) {
  std::uint64_t word = 0;
  for (const char byte : eight_bytes) word = word << 8 | static_cast<unsigned char>(byte);
  return word;
}

constexpr std::uint64_t kShapeKey = packed("\"shape\":");

}  // namespace

Failure past_limit(Code code) {
  switch (code) {
    case Code::ManifestTooLarge:
      return fail(code, "the manifest's length is past the limit of {} MiB.", kMaxManifestBytes >> 20);
    case Code::NestingTooDeep:
      return fail(code, "the manifest's values are nested past the limit of {} levels.", kMaxNesting);
    case Code::TooManyStorages:
      return fail(code, "there are more storages than the limit of {}.", with_commas(kMaxStorages));
    default:
      return fail(code, "a shape has more dimensions than the limit of {}.", kMaxRank);
  }
}

void LimitScanner::add(std::string_view text) {
  LimitScanner scan = *this;  // a local copy stays in registers
  for (const char byte : text) {
    if (scan.passed_) break;
    if (scan.in_string_) {
      scan.in_string_ = scan.escaped_ || byte != '"';
      scan.escaped_ = !scan.escaped_ && byte == '\\';
    } else {
      scan.structure(byte);
    }
    scan.recent_ = scan.recent_ << 8 | static_cast<unsigned char>(byte);
  }
  *this = scan;
}

inline void LimitScanner::structure(char byte) {
  if (byte == '"') {
    in_string_ = true;
  } else if (byte == '[' || byte == '{') {
    rank_ = byte == '[' && recent_ == kShapeKey ? 1 : 0;
    shapes_ += rank_;
    if (++depth_ > kMaxNesting) passed_ = Code::NestingTooDeep;
    if (shapes_ > kMaxStorages) passed_ = Code::TooManyStorages;  // last, since it has precedence
  } else if (byte == ']' || byte == '}') {
    rank_ = 0;
    if (depth_ > 0) --depth_;
  } else if (byte == ',' && rank_ > 0 && ++rank_ > kMaxRank) {
    passed_ = Code::RankTooLarge;
  }
}

Status LimitScanner::verdict() const {
  if (passed_) return past_limit(*passed_);
  return {};
}

}  // namespace ckpt
