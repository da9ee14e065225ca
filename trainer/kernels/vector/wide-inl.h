// Two vectors in step. A long chain of operations, such as the exponential's, keeps the CPU busy only if the
// instructions of independent chains alternate. No lane's result changes.

namespace ckpt::kernels::CKPT_TARGET {

constexpr std::size_t kWideLanes = 2 * kLanes;
static_assert(kQueryTile % kWideLanes == 0);

struct Wide {
  Vec low, high;

  Wide(Vec first, Vec second) : low(first), high(second) {}
  Wide(Vec both) : low(both), high(both) {}  // NOLINT(google-explicit-constructor)
};

inline Wide operator+(Wide a, Wide b) { return {a.low + b.low, a.high + b.high}; }
inline Wide operator-(Wide a, Wide b) { return {a.low - b.low, a.high - b.high}; }
inline Wide operator*(Wide a, Wide b) { return {a.low * b.low, a.high * b.high}; }
inline Wide operator/(Wide a, Wide b) { return {a.low / b.low, a.high / b.high}; }
inline Wide maximum(Wide a, Wide b) { return {maximum(a.low, b.low), maximum(a.high, b.high)}; }
inline Wide mul_add(Wide a, Wide b, Wide c) { return {mul_add(a.low, b.low, c.low), mul_add(a.high, b.high, c.high)}; }
inline Wide if_less(Wide a, Wide b, Wide then, Wide otherwise) {
  return {if_less(a.low, b.low, then.low, otherwise.low), if_less(a.high, b.high, then.high, otherwise.high)};
}
inline Wide low_bits_as_exponent(Wide value) {
  return {low_bits_as_exponent(value.low), low_bits_as_exponent(value.high)};
}

struct WideLanes {
  [[nodiscard]] Wide get(const float* from) const { return {load(from), load(from + kLanes)}; }
  void put(Wide value, float* to) const {
    store(value.low, to);
    store(value.high, to + kLanes);
  }
};

// As for_each_vector, for a body that takes either kind.
template <class Body>
[[gnu::flatten]] inline void for_each_wide(Range range, const Body& body) {
  for (; range.size() >= kWideLanes; range.begin += kWideLanes) body(range.begin, WideLanes{});
  for_each_vector(range, body);
}

}  // namespace ckpt::kernels::CKPT_TARGET
