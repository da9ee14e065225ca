// Every vector operation that the kernels use. All but transpose_block work lane by lane, and each is exactly rounded,
// so a lane's result cannot depend on the width. The tests supply a second, plain implementation with 16 lanes. Like
// every file in this folder it is included once for each instruction set, and so has no guard.

namespace ckpt::kernels::CKPT_TARGET {

namespace hn = hwy::HWY_NAMESPACE;
using Tag = hn::ScalableTag<float>;
using Vec = hn::Vec<Tag>;

constexpr std::size_t kLanes = hn::MaxLanes(Tag());
constexpr bool kIsNeon = HWY_ARCH_ARM && HWY_TARGET != HWY_EMU128 && HWY_TARGET != HWY_SCALAR;
constexpr std::string_view kName = HWY_TARGET == HWY_AVX3   ? "avx512"
                                   : HWY_TARGET == HWY_AVX2 ? "avx2"
                                   : kIsNeon                ? "neon"
                                                            : "baseline";
constexpr std::size_t kRegisters = HWY_TARGET == HWY_AVX3 || kIsNeon ? 32 : 16;

HWY_INLINE Vec broadcast(float value) { return hn::Set(Tag(), value); }
HWY_INLINE Vec load(const float* from) { return hn::LoadU(Tag(), from); }
HWY_INLINE Vec load(const Bf16* from) {
  const hn::Rebind<hwy::bfloat16_t, Tag> narrow;
  return hn::PromoteTo(Tag(), hn::LoadU(narrow, reinterpret_cast<const hwy::bfloat16_t*>(from)));
}
HWY_INLINE Vec load(const F16* from) {
  const hn::Rebind<hwy::float16_t, Tag> narrow;
  return hn::PromoteTo(Tag(), hn::LoadU(narrow, reinterpret_cast<const hwy::float16_t*>(from)));
}
HWY_INLINE void store(Vec value, float* to) { hn::StoreU(value, Tag(), to); }

// With the operators + - * /, which Highway defines.
HWY_INLINE Vec mul_add(Vec a, Vec b, Vec c) { return hn::MulAdd(a, b, c); }
HWY_INLINE Vec maximum(Vec a, Vec b) { return hn::Max(a, b); }
HWY_INLINE Vec square_root(Vec value) { return hn::Sqrt(value); }

// a < b ? then : otherwise
HWY_INLINE Vec if_less(Vec a, Vec b, Vec then, Vec otherwise) { return hn::IfThenElse(hn::Lt(a, b), then, otherwise); }

// As mul_add. A result just below the least normal number is rounded up to that by x86, but Arm flushes it first. A
// moment that decays passes that point on its way to zero, so there Arm rounds twice the result, which is normal.
HWY_INLINE Vec decaying_mul_add(Vec a, Vec b, Vec c) {
  const Vec result = mul_add(a, b, c);
  if constexpr (!kIsNeon) return result;
  return hn::IfThenElse(hn::Eq(result, hn::Zero(Tag())), mul_add(a, b + b, c + c) * broadcast(0.5F), result);
}

// Moves each lane's lowest bits into its exponent field.
HWY_INLINE Vec low_bits_as_exponent(Vec value) {
  return hn::BitCast(Tag(), hn::ShiftLeft<23>(hn::BitCast(hn::RebindToUnsigned<Tag>(), value)));
}

// to[4, kTransposedRows] = from[kTransposedRows, 4]^T. With AVX2, rows i and i + 4 are loaded into the halves of one
// vector, and the same eight shuffles turn both.
constexpr std::size_t kTransposedRows = kLanes == 8 ? 8 : 4;

HWY_INLINE void transpose_block(const float* from, std::size_t from_stride, float* to, std::size_t to_stride) {
#if HWY_TARGET == HWY_SCALAR
  for (std::size_t i = 0; i < 16; ++i) to[i % 4 * to_stride + i / 4] = from[i / 4 * from_stride + i % 4];
#else
  const hn::FixedTag<float, kTransposedRows> d;
  const auto row = [&](std::size_t i) HWY_ATTR {
    const hn::Full128<float> four;
#if HWY_TARGET == HWY_AVX2
    return hn::Combine(d, hn::LoadU(four, from + (i + 4) * from_stride), hn::LoadU(four, from + i * from_stride));
#else
    return hn::LoadU(four, from + i * from_stride);
#endif
  };
  const auto row0 = row(0), row1 = row(1), row2 = row(2), row3 = row(3);
  const auto left02 = hn::InterleaveLower(d, row0, row2);
  const auto left13 = hn::InterleaveLower(d, row1, row3);
  const auto right02 = hn::InterleaveUpper(d, row0, row2);
  const auto right13 = hn::InterleaveUpper(d, row1, row3);
  hn::StoreU(hn::InterleaveLower(d, left02, left13), d, to);
  hn::StoreU(hn::InterleaveUpper(d, left02, left13), d, to + to_stride);
  hn::StoreU(hn::InterleaveLower(d, right02, right13), d, to + 2 * to_stride);
  hn::StoreU(hn::InterleaveUpper(d, right02, right13), d, to + 3 * to_stride);
#endif
}

}  // namespace ckpt::kernels::CKPT_TARGET
