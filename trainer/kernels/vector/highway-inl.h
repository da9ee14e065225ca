// Every vector operation that the kernels use. All but the shuffles at the end work lane by lane, and each is exactly
// rounded, so a lane's result cannot depend on the width. The tests supply a second, plain implementation with 16
// lanes. Like every file in this folder it is included once for each instruction set, and so has no guard.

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

// A lane as a pair of bf16, the first in its lower half.
using Bits = hn::RebindToUnsigned<Tag>;

HWY_INLINE Vec first_of_pair(Vec pairs) { return hn::BitCast(Tag(), hn::ShiftLeft<16>(hn::BitCast(Bits(), pairs))); }
HWY_INLINE Vec second_of_pair(Vec pairs) { return hn::And(pairs, hn::BitCast(Tag(), hn::Set(Bits(), 0xffff0000))); }

// Rounds as vcvtneps2bf16 does: to nearest even, a denormal to zero, and NaN to a quiet one. The result is the upper
// half.
HWY_INLINE hn::Vec<Bits> rounded_bits(Vec value) {
  const Bits d;
  const auto bits = hn::BitCast(d, value);
  const auto nearest = bits + hn::Set(d, 0x7fff) + hn::And(hn::ShiftRight<16>(bits), hn::Set(d, 1));
  const auto is_tiny = hn::Eq(hn::And(bits, hn::Set(d, 0x7f800000)), hn::Zero(d));
  const auto number = hn::IfThenElse(is_tiny, hn::And(bits, hn::Set(d, 0x80000000)), nearest);
  return hn::IfThenElse(hn::RebindMask(d, hn::Eq(value, value)), number, hn::Or(bits, hn::Set(d, 0x400000)));
}

HWY_INLINE Vec round_into_pair(Vec first, Vec second) {
  const Vec upper = second_of_pair(hn::BitCast(Tag(), rounded_bits(second)));
  return hn::Or(upper, hn::BitCast(Tag(), hn::ShiftRight<16>(rounded_bits(first))));
}

// Every other lane of two vectors that lie in a row, from lane 0 or from lane 1.
#if HWY_TARGET == HWY_SCALAR
HWY_INLINE Vec even_lanes(Vec low, Vec /*high*/) { return low; }
HWY_INLINE Vec odd_lanes(Vec /*low*/, Vec high) { return high; }
#else
HWY_INLINE Vec even_lanes(Vec low, Vec high) { return hn::ConcatEven(Tag(), high, low); }
HWY_INLINE Vec odd_lanes(Vec low, Vec high) { return hn::ConcatOdd(Tag(), high, low); }
#endif

#if HWY_TARGET != HWY_SCALAR
// Four floats from each of the rows 0, 4, 8, ..., as many as fill the vector.
template <std::size_t kCount>
HWY_INLINE auto load_fours(const float* from, std::size_t stride) {
  const hn::FixedTag<float, kCount> d;
  if constexpr (kCount == 4) {
    return hn::LoadU(d, from);
  } else {
    return hn::Combine(d, load_fours<kCount / 2>(from + kCount / 2 * stride, stride),
                       load_fours<kCount / 2>(from, stride));
  }
}
#endif

// to[4, kRows] = from[kRows, 4]^T, for 4 or kLanes rows. The same eight shuffles turn each 128 bits of the vectors.
template <std::size_t kRows>
HWY_INLINE void transpose_block(const float* from, std::size_t from_stride, float* to, std::size_t to_stride) {
#if HWY_TARGET == HWY_SCALAR
  for (std::size_t i = 0; i < 16; ++i) to[i % 4 * to_stride + i / 4] = from[i / 4 * from_stride + i % 4];
#else
  const hn::FixedTag<float, kRows> d;
  const auto row = [&](std::size_t i) HWY_ATTR { return load_fours<kRows>(from + i * from_stride, from_stride); };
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
