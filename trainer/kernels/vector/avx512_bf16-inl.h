// The kernels for AVX-512 with its instructions for bf16. They are written as assembly because Highway 1.0 has no
// target with them, and the compiler would want the feature on every function that they are inlined into.

namespace ckpt::kernels::CKPT_TARGET {

struct NativeBf16 {
  static constexpr std::size_t kTerms = 2, kPasses = 1;

  static Vec factor(std::size_t /*pass*/, Vec slots) { return slots; }
  static Vec add_product(Vec a, Vec b, Vec sum) {
    asm("vdpbf16ps %2, %1, %0" : "+v"(sum.raw) : "v"(a.raw), "v"(b.raw));
    return sum;
  }
  static Vec pair_neighbours(Vec low, Vec high) {
    Vec pairs;
    asm("vcvtne2ps2bf16 %1, %2, %0" : "=v"(pairs.raw) : "vm"(low.raw), "v"(high.raw));
    return pairs;
  }
  static Vec pair_up(Vec first, Vec second) {
    const __m512i places = _mm512_set_epi16(31, 15, 30, 14, 29, 13, 28, 12, 27, 11, 26, 10, 25, 9, 24, 8, 23, 7, 22, 6,
                                            21, 5, 20, 4, 19, 3, 18, 2, 17, 1, 16, 0);
    const __m512i in_turn = _mm512_castps_si512(pair_neighbours(first, second).raw);
    return Vec{_mm512_castsi512_ps(_mm512_permutexvar_epi16(places, in_turn))};
  }
};

constexpr KernelSet kBf16Kernels = kernels_with<NativeBf16>("avx512_bf16");

}  // namespace ckpt::kernels::CKPT_TARGET
