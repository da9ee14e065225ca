#include "format/foreign/torch/types.h"

#include <algorithm>
#include <array>

namespace ckpt::foreign {
namespace {

// Each dtype's own row comes before those of the quantised types that share it.
constexpr auto kTypes = std::to_array<TorchType>({
    {DType::f64, "float64", "DoubleStorage"},
    {DType::f32, "float32", "FloatStorage"},
    {DType::f16, "float16", "HalfStorage"},
    {DType::bf16, "bfloat16", "BFloat16Storage"},
    {DType::f8e4m3, "float8_e4m3fn", ""},
    {DType::f8e5m2, "float8_e5m2", ""},
    {DType::f8e4m3fnuz, "float8_e4m3fnuz", ""},
    {DType::f8e5m2fnuz, "float8_e5m2fnuz", ""},
    {DType::f8e8m0, "float8_e8m0fnu", ""},
    {DType::f4e2m1x2, "float4_e2m1fn_x2", ""},
    {DType::i64, "int64", "LongStorage"},
    {DType::i32, "int32", "IntStorage"},
    {DType::i16, "int16", "ShortStorage"},
    {DType::i8, "int8", "CharStorage"},
    {DType::u64, "uint64", ""},
    {DType::u32, "uint32", ""},
    {DType::u16, "uint16", ""},
    {DType::u8, "uint8", "ByteStorage"},
    {DType::boolean, "bool", "BoolStorage"},
    {DType::c32, "complex32", ""},
    {DType::c64, "complex64", "ComplexFloatStorage"},
    {DType::c128, "complex128", "ComplexDoubleStorage"},
    {DType::u8, "", "storage.UntypedStorage"},
    {DType::u8, "", "QUInt8Storage"},
    {DType::u8, "", "QUInt4x2Storage"},
    {DType::u8, "", "QUInt2x4Storage"},
    {DType::i8, "", "QInt8Storage"},
    {DType::i32, "", "QInt32Storage"},
});

std::optional<DType> look_up(std::string_view global, std::string_view TorchType::*column) {
  // Old files name a storage after its device.
  for (const std::string_view module : {"torch.cuda.", "torch."}) {
    if (!global.starts_with(module) || global == module) continue;
    const auto* found = std::ranges::find(kTypes, global.substr(module.size()), column);
    if (found != kTypes.end()) return found->dtype;
  }
  return std::nullopt;
}

}  // namespace

const TorchType& torch_type(DType dtype) { return *std::ranges::find(kTypes, dtype, &TorchType::dtype); }
std::optional<DType> dtype_of_global(std::string_view global) { return look_up(global, &TorchType::name); }
std::optional<DType> dtype_of_storage(std::string_view global) { return look_up(global, &TorchType::storage); }

}  // namespace ckpt::foreign
