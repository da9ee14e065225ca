// The machine's words as Z3 sees them. The proofs take it on trust that these mean what NativeWords does.
#pragma once

#include <z3++.h>

#include "format/layout/step.h"

namespace ckpt::proofs {

inline z3::context& context() {
  static z3::context one;
  return one;
}

// A mistake put in on purpose, to show that the theorems can fail.
enum class Flaw { none, signed_comparison, loose_comparison, unchecked_product, half_alignment, larger_domain };

template <Flaw kFlaw>
struct BitVectors {
  using Word = z3::expr;
  using Flag = z3::expr;
  static constexpr std::uint64_t kMaxMomentElements = Words64::kMaxMomentElements + (kFlaw == Flaw::larger_domain);

  static Word word(std::uint64_t number) { return context().bv_val(number, 64); }
  static Word add(const Word& a, const Word& b) { return a + b; }
  static Word multiply(const Word& a, const Word& b) { return a * b; }
  static Word select(const Flag& flag, const Word& yes, const Word& no) { return z3::ite(flag, yes, no); }

  static Word clear_bits(const Word& a, const Word& mask) {
    return a & ~(kFlaw == Flaw::half_alignment ? z3::lshr(mask, 1) : mask);
  }
  static Flag less(const Word& a, const Word& b) {
    return kFlaw == Flaw::signed_comparison ? a < b : kFlaw == Flaw::loose_comparison ? z3::ule(a, b) : z3::ult(a, b);
  }
  static Flag product_overflows(const Word& a, const Word& b) {
    return kFlaw == Flaw::unchecked_product ? context().bool_val(false) : !z3::bvmul_no_overflow(a, b, false);
  }
};

// The same words as integers modulo 2^64. A shape's true product has no bound, so no bit-vector is wide enough for it.
template <Flaw kFlaw>
struct Residues {
  using Word = z3::expr;
  using Flag = z3::expr;

  static Word modulus() { return context().int_val("18446744073709551616"); }
  static Word word(std::uint64_t number) { return context().int_val(number); }
  static Word multiply(const Word& a, const Word& b) { return z3::mod(a * b, modulus()); }
  static Flag less(const Word& a, const Word& b) { return kFlaw == Flaw::loose_comparison ? a <= b : a < b; }
  static Flag product_overflows(const Word& a, const Word& b) {
    return kFlaw == Flaw::unchecked_product ? context().bool_val(false) : a * b >= modulus();
  }
};

}  // namespace ckpt::proofs
