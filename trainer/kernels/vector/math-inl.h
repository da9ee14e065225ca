// The exponential, the sigmoid and GELU, from exactly rounded operations. V is a Vec or a Wide.

namespace ckpt::kernels::CKPT_TARGET {

constexpr float kInfinity = std::numeric_limits<float>::infinity();
constexpr float kExpLimit = 88.0F;

// e^x for x <= kExpLimit, within 2 units in the last place. Exactly 0 from -kExpLimit down; NaN stays NaN.
template <class V>
[[gnu::always_inline]] inline V exponential(V x) {
  x = if_less(x, broadcast(-kExpLimit), broadcast(-kExpLimit), x);
  // x = n ln 2 + r. Adding 1.5 * 2^23 rounds to an integer, and leaves n + 127 in the lowest bits.
  const Vec rounder = broadcast(0x1.8p23F + 127);
  const V biased = mul_add(x, broadcast(std::numbers::log2e_v<float>), rounder);
  const V n = biased - rounder;
  constexpr float kLn2Head = 0x1.62ep-1F;  // short enough for n times it to be exact
  constexpr auto kLn2Tail = static_cast<float>(std::numbers::ln2 - kLn2Head);
  const V r = mul_add(n, broadcast(-kLn2Tail), mul_add(n, broadcast(-kLn2Head), x));
  V series = mul_add(broadcast(1.0F / 5040), r, broadcast(1.0F / 720));
  series = mul_add(series, r, broadcast(1.0F / 120));
  series = mul_add(series, r, broadcast(1.0F / 24));
  series = mul_add(series, r, broadcast(1.0F / 6));
  series = mul_add(series, r, broadcast(1.0F / 2));
  series = mul_add(series, r, broadcast(1.0F));
  series = mul_add(series, r, broadcast(1.0F));
  return series * low_bits_as_exponent(biased);
}

// 1 / (1 + e^x)
template <class V>
[[gnu::always_inline]] inline V sigmoid_of_minus(const V& x) {
  const Vec one = broadcast(1.0F);
  const Vec limit = broadcast(kExpLimit);
  return one / (one + exponential(if_less(limit, x, limit, x)));
}

template <class V>
struct Gelu {
  V value, slope;
};

// x (1 + tanh(u)) / 2 = x / (1 + e^(-2u)), where u = sqrt(2 / pi) (x + 0.044715 x^3).
template <class V>
[[gnu::always_inline]] inline Gelu<V> gelu(const V& x) {
  constexpr double kLinear = 2 * std::numbers::sqrt2 * std::numbers::inv_sqrtpi;
  constexpr double kCubic = kLinear * 0.044715;
  const Vec one = broadcast(1.0F);
  const V square = x * x;
  const V power = x * mul_add(square, broadcast(static_cast<float>(-kCubic)), broadcast(static_cast<float>(-kLinear)));
  const V gate = sigmoid_of_minus(power);
  const V value = x * gate;
  const V rate = mul_add(square, broadcast(static_cast<float>(3 * kCubic)), broadcast(static_cast<float>(kLinear)));
  return {value, mul_add(value * (one - gate), rate, gate)};
}

}  // namespace ckpt::kernels::CKPT_TARGET
