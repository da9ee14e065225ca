#include "format/layout/dtype.h"

#include <array>

namespace ckpt {
namespace {

struct DTypeInfo {
  std::string_view name;
  std::uint64_t width;
};

// In the order of the enumeration.
constexpr auto kDTypes = std::to_array<DTypeInfo>({
    {"f64", 8},        {"f32", 4},        {"f16", 2},    {"bf16", 2},     {"f8e4m3", 1}, {"f8e5m2", 1},
    {"f8e4m3fnuz", 1}, {"f8e5m2fnuz", 1}, {"f8e8m0", 1}, {"f4e2m1x2", 1}, {"i64", 8},    {"i32", 4},
    {"i16", 2},        {"i8", 1},         {"u64", 8},    {"u32", 4},      {"u16", 2},    {"u8", 1},
    {"bool", 1},       {"c32", 4},        {"c64", 8},    {"c128", 16},
});
static_assert(kDTypes.size() == static_cast<std::size_t>(DType::c128) + 1);

}  // namespace

std::string_view dtype_name(DType dtype) { return kDTypes.at(static_cast<std::size_t>(dtype)).name; }

std::optional<DType> parse_dtype(std::string_view name) {
  for (std::size_t index = 0; index < kDTypes.size(); ++index) {
    if (kDTypes[index].name == name) return static_cast<DType>(index);
  }
  return std::nullopt;
}

std::uint64_t dtype_width(DType dtype) { return kDTypes.at(static_cast<std::size_t>(dtype)).width; }

}  // namespace ckpt
