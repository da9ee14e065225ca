#include "verify/elements.h"

#include <fnmatch.h>

#include <algorithm>
#include <array>
#include <cmath>
#include <cstring>

#include "format/layout/floats.h"

namespace ckpt {
namespace {

constexpr std::size_t kStretchElements = 2048;  // their numbers stay in the first cache
constexpr unsigned kMaxWorkers = 16;            // bounds the buffers

template <class Stored>
void widen(std::span<const std::byte> bytes, std::span<double> out) {
  for (std::size_t index = 0; index < out.size(); ++index) {
    Stored stored;
    std::memcpy(&stored, bytes.data() + index * sizeof stored, sizeof stored);
    out[index] = static_cast<double>(stored);
  }
}

void widen_halves(DType dtype, std::span<const std::byte> bytes, std::span<double> out) {
  std::array<float, kStretchElements> floats;
  for (std::size_t done = 0; done < out.size(); done += floats.size()) {
    const std::size_t count = std::min(floats.size(), out.size() - done);
    to_f32(dtype, bytes.subspan(2 * done, 2 * count), std::span(floats).first(count));
    std::copy_n(floats.begin(), count, out.begin() + static_cast<std::ptrdiff_t>(done));
  }
}

// A sign bit, then the exponent, then the fraction.
double small_float(int bits, int exponent_bits, int fraction_bits, int bias) {
  const int fraction = bits & ((1 << fraction_bits) - 1);
  const int exponent = bits >> fraction_bits & ((1 << exponent_bits) - 1);
  const int significand = exponent == 0 ? fraction : fraction | 1 << fraction_bits;
  const double magnitude = std::ldexp(significand, std::max(exponent, 1) - bias - fraction_bits);
  return bits >> (exponent_bits + fraction_bits) != 0 ? -magnitude : magnitude;
}

double byte_float(DType dtype, int bits) {
  const int magnitude = bits & 0x7f;
  switch (dtype) {
    case DType::f8e4m3:
      return magnitude == 0x7f ? NAN : small_float(bits, 4, 3, 7);
    case DType::f8e5m2:
      return magnitude > 0x7c ? NAN : small_float(bits, 5, 2, 15) * (magnitude == 0x7c ? INFINITY : 1);
    case DType::f8e4m3fnuz:
      return bits == 0x80 ? NAN : small_float(bits, 4, 3, 8);
    case DType::f8e5m2fnuz:
      return bits == 0x80 ? NAN : small_float(bits, 5, 2, 16);
    default:
      return bits == 0xff ? NAN : std::ldexp(1, bits - 127);
  }
}

}  // namespace

std::size_t numbers_in(DType dtype) { return dtype >= DType::c32 || dtype == DType::f4e2m1x2 ? 2 : 1; }

void to_f64(DType dtype, std::span<const std::byte> bytes, std::span<double> out) {
  switch (dtype) {
    case DType::f64:
    case DType::c128:
      return widen<double>(bytes, out);
    case DType::f32:
    case DType::c64:
      return widen<float>(bytes, out);
    case DType::f16:
    case DType::c32:
      return widen_halves(DType::f16, bytes, out);
    case DType::bf16:
      return widen_halves(dtype, bytes, out);
    case DType::i64:
      return widen<std::int64_t>(bytes, out);
    case DType::i32:
      return widen<std::int32_t>(bytes, out);
    case DType::i16:
      return widen<std::int16_t>(bytes, out);
    case DType::i8:
      return widen<std::int8_t>(bytes, out);
    case DType::u64:
      return widen<std::uint64_t>(bytes, out);
    case DType::u32:
      return widen<std::uint32_t>(bytes, out);
    case DType::u16:
      return widen<std::uint16_t>(bytes, out);
    case DType::u8:
    case DType::boolean:
      return widen<std::uint8_t>(bytes, out);
    case DType::f4e2m1x2:
      for (std::size_t index = 0; index < out.size(); ++index) {
        out[index] = small_float(std::to_integer<int>(bytes[index / 2]) >> 4 * (index % 2) & 15, 2, 1, 1);
      }
      return;
    default:
      std::ranges::transform(bytes, out.begin(),
                             [&](std::byte byte) { return byte_float(dtype, std::to_integer<int>(byte)); });
  }
}

// A chunk is whole pieces of its widest field, and of the others too unless they are over four times narrower.
std::size_t Chunks::add(std::vector<FieldOf> fields) {
  std::uint64_t narrowest = dtype_width(DType::c128);
  std::uint64_t widest = 1;
  for (const FieldOf& one : fields) {
    narrowest = std::min(narrowest, dtype_width(one.source->catalog().field(one.field).dtype));
    widest = std::max(widest, dtype_width(one.source->catalog().field(one.field).dtype));
  }
  const std::uint64_t stride = std::min(kPieceBytes / narrowest, 4 * kPieceBytes / widest);
  const std::uint64_t elements = fields.front().source->catalog().field(fields.front().field).elements;
  for (std::uint64_t first = 0; first < elements; first += stride) {
    chunks_.push_back({lists_.size(), first, std::min(stride, elements - first)});
  }
  lists_.push_back(std::move(fields));
  return lists_.size() - 1;
}

Status Chunks::visit(const Work& work, const std::function<void(std::size_t, const Stretch&)>& visit) const {
  struct Buffer {
    std::vector<std::byte> bytes;
    std::array<double, 2 * kStretchElements> numbers;
  };
  const Work bounded{std::clamp(work.threads, 1U, kMaxWorkers), work.poll};
  std::vector<std::vector<Buffer>> buffers(bounded.threads);
  return parallel_for(chunks_.size(), bounded, [&](std::uint64_t index, unsigned worker) -> Status {
    const Chunk& chunk = chunks_[index];
    const std::vector<FieldOf>& fields = lists_[chunk.list];
    std::vector<Buffer>& own = buffers[worker];
    own.resize(std::max(own.size(), fields.size()));
    std::vector<DType> dtypes;
    for (std::size_t side = 0; side < fields.size(); ++side) {
      const std::uint64_t width =
          dtype_width(dtypes.emplace_back(fields[side].source->catalog().field(fields[side].field).dtype));
      own[side].bytes.resize(chunk.count * width);
      CKPT_TRY(read_range(*fields[side].source, fields[side].field, chunk.first * width, own[side].bytes));
    }
    Stretch stretch{{fields.size(), std::span<const std::byte>()}, {fields.size(), std::span<const double>()}};
    for (std::uint64_t first = 0; first < chunk.count; first += kStretchElements) {
      const std::uint64_t count = std::min<std::uint64_t>(kStretchElements, chunk.count - first);
      for (std::size_t side = 0; side < fields.size(); ++side) {
        const std::uint64_t width = dtype_width(dtypes[side]);
        const std::span<double> numbers = std::span(own[side].numbers).first(count * numbers_in(dtypes[side]));
        stretch.bytes[side] = std::span(own[side].bytes).subspan(first * width, count * width);
        to_f64(dtypes[side], stretch.bytes[side], numbers);
        stretch.numbers[side] = numbers;
      }
      visit(index, stretch);
    }
    return {};
  });
}

bool matches_glob(const std::string& pattern, const std::string& name) {
  return pattern == name || fnmatch(pattern.c_str(), name.c_str(), 0) == 0;
}

}  // namespace ckpt
