// How a product holds its factors: in slots of 32 bits, each with kTerms consecutive terms of a sum. Slots are moved as
// floats, so the code that packs and tiles them serves both precisions. Its parameter `Math` is one of these types.

namespace ckpt::kernels::CKPT_TARGET {

struct InF32 {
  static constexpr std::size_t kTerms = 1, kPasses = 1;

  static Vec factor(std::size_t /*pass*/, Vec slots) { return slots; }
  static Vec add_product(Vec a, Vec b, Vec sum) { return mul_add(a, b, sum); }
};

// What vdpbf16ps does, in two passes of f32 arithmetic.
struct EmulatedBf16 {
  static constexpr std::size_t kTerms = 2, kPasses = 2;

  static Vec factor(std::size_t pass, Vec slots) { return pass == 0 ? second_of_pair(slots) : first_of_pair(slots); }
  static Vec add_product(Vec a, Vec b, Vec sum) { return mul_add(a, b, sum); }
  static Vec pair_up(Vec first, Vec second) { return round_into_pair(first, second); }
  static Vec pair_neighbours(Vec low, Vec high) { return pair_up(even_lanes(low, high), odd_lanes(low, high)); }
};

template <class Math>
constexpr std::size_t slots_for(std::size_t terms) {
  return divide_up(terms, Math::kTerms);
}

template <class Math>
[[gnu::always_inline]] inline Vec add_slots(Vec a, Vec b, Vec sum) {
#pragma GCC unroll 2
  for (std::size_t pass = 0; pass < Math::kPasses; ++pass) {
    sum = Math::add_product(Math::factor(pass, a), Math::factor(pass, b), sum);
  }
  return sum;
}

// to[rows, slots] = from[rows, terms], for a sum that runs along each row. `to` may be `from`.
template <class Math, class Element>
inline void slots_along(const Element* from, std::size_t from_stride, std::size_t rows, std::size_t terms, float* to,
                        std::size_t to_stride) {
  if constexpr (Math::kTerms == 1) {
    copy_rows(from, from_stride, rows, terms, to, to_stride);
  } else {
    const auto pairs = [](const Element* first) { return Math::pair_neighbours(load(first), load(first + kLanes)); };
    const std::size_t whole = terms / (2 * kLanes) * (2 * kLanes);
    for (std::size_t row = 0; row < rows; ++row, from += from_stride, to += to_stride) {
      for (std::size_t k = 0; k < whole; k += 2 * kLanes) store(pairs(from + k), to + k / 2);
      if (whole == terms) continue;
      std::array<Element, 2 * kLanes> rest{};
      std::copy(from + whole, from + terms, rest.begin());
      FirstLanes{slots_for<Math>(terms - whole)}.put(pairs(rest.data()), to + whole / 2);
    }
  }
}

// The slots of a sum that runs down the rows, from the row of `from` and those after it, of which there are `terms`.
template <class Math, class Lanes>
[[gnu::always_inline]] inline Vec slots_down(const float* from, std::size_t stride, std::size_t terms, Lanes lanes) {
  if constexpr (Math::kTerms == 1) {
    return lanes.get(from);
  } else {
    return Math::pair_up(lanes.get(from), terms > 1 ? lanes.get(from + stride) : broadcast(0.0F));
  }
}

// to[slots, cols] = from[terms, cols], for a sum that runs down each column. `to` may be `from`.
template <class Math>
inline void slots_across(const float* from, std::size_t from_stride, std::size_t terms, std::size_t cols, float* to,
                         std::size_t to_stride) {
  for (std::size_t k = 0; k < terms; k += Math::kTerms, from += Math::kTerms * from_stride, to += to_stride) {
    for_each_vector({0, cols}, [=](std::size_t i, auto lanes) {
      lanes.put(slots_down<Math>(from + i, from_stride, terms - k, lanes), to + i);
    });
  }
}

template <class Math>
void narrow(const float* from, Range range, Bf16* out) {
  slots_along<Math>(from + range.begin, 0, 1, range.size(), reinterpret_cast<float*>(out + range.begin), 0);
}

}  // namespace ckpt::kernels::CKPT_TARGET
