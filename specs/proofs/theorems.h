// What is claimed of format/layout/step.h, for all 64-bit inputs. The right-hand sides restate specs/derivation.md in
// 128 bits, where nothing wraps: no value in them reaches 2^70.
#pragma once

#include <string>
#include <utility>
#include <vector>

#include "specs/proofs/words.h"

namespace ckpt::proofs {

struct Theorem {
  std::string name;
  z3::expr given;
  z3::expr claim;
};
using Theorems = std::vector<Theorem>;

inline z3::expr any_word(const char* name) { return context().bv_const(name, 64); }
inline z3::expr exact(const z3::expr& word) { return z3::zext(word, 64); }
inline z3::expr exact(std::uint64_t number) { return context().bv_val(number, 128); }
inline z3::expr too_large(const z3::expr& number) { return z3::uge(number, z3::shl(exact(1), 64)); }
inline z3::expr aligned(const z3::expr& number) { return z3::urem(number, exact(64)) == 0; }
inline z3::expr align(const z3::expr& number) {
  return z3::ite(aligned(number), number, number - z3::urem(number, exact(64)) + exact(64));
}

// The verdict of the first rule that is broken, or 0.
inline z3::expr first_broken(const std::vector<std::pair<z3::expr, Code>>& rules) {
  z3::expr verdict = context().bv_val(0, 64);
  for (auto rule = rules.rbegin(); rule != rules.rend(); ++rule) {
    verdict = z3::ite(rule->first, context().bv_val(Steps<Words64>::verdict(rule->second), 64), verdict);
  }
  return verdict;
}

// The invariant: every field is aligned and ends at or before the cursor. It holds of no fields at any cursor. If it
// holds of an earlier field, whichever that is, then after an accepted step it holds of that field and of the new ones,
// and each new one starts at or after the end of all before it. So any number of fields is ordered and disjoint.
inline Theorem keeps_invariant(const std::string& step, const z3::expr& accepted, const z3::expr& cursor,
                               const std::vector<z3::expr>& offsets, const z3::expr& bytes, const z3::expr& next) {
  const z3::expr earlier = exact(any_word("earlier_offset"));
  z3::expr end = earlier + exact(any_word("earlier_bytes"));
  const z3::expr given = accepted && aligned(earlier) && z3::ule(end, exact(cursor));
  z3::expr claim = z3::ule(end, exact(next));
  for (const z3::expr& offset : offsets) {
    claim = claim && aligned(exact(offset)) && z3::ule(end, exact(offset));
    end = exact(offset) + exact(bytes);
    claim = claim && z3::ule(end, exact(next));
  }
  return {step + " keeps the invariant", given, claim};
}

// By induction over the dimensions, a Product stands for their true product.
template <Flaw kFlaw>
Theorems shape_theorems() {
  using Words = Residues<kFlaw>;
  using Step = Steps<Words>;
  const auto is_word = [](const z3::expr& number) { return number >= 0 && number < Words::modulus(); };
  const auto stands_for = [&](const typename Step::Product& product, const z3::expr& truth) {
    const z3::expr refused = product.overflow && !product.has_zero;
    return truth >= 0 && is_word(product.value) && product.has_zero == (truth == 0) &&
           refused == (truth >= Words::modulus()) && (refused || product.value == truth);
  };
  const z3::expr truth = context().int_const("true_product");
  const z3::expr dimension = context().int_const("dimension");
  const typename Step::Product before{context().int_const("value"), context().bool_const("overflow"),
                                      context().bool_const("has_zero")};
  return {{"a scalar has one element", context().bool_val(true), stands_for(Step::no_dimensions(), Words::word(1))},
          {"a further dimension keeps the product true", stands_for(before, truth) && is_word(dimension),
           stands_for(Step::times(before, dimension), truth * dimension)}};
}

template <Flaw kFlaw>
Theorems parameter_theorems(std::uint64_t width) {
  using Step = Steps<BitVectors<kFlaw>>;
  const z3::expr cursor = any_word("cursor");
  const typename Step::Product shape{any_word("elements"), context().bool_const("overflow"),
                                     context().bool_const("has_zero")};
  const auto placed = Step::parameter(cursor, shape, context().bv_val(width, 64));

  const z3::expr offset = align(exact(cursor));
  const z3::expr bytes = exact(shape.value) * exact(width);
  const z3::expr verdict = first_broken({{shape.overflow && !shape.has_zero, Code::ElementCountOverflow},
                                         {too_large(offset), Code::AlignmentOverflow},
                                         {too_large(bytes), Code::ByteCountOverflow},
                                         {too_large(offset + bytes), Code::ParameterExtentOverflow}});
  const std::string step = "a parameter of width " + std::to_string(width);
  const z3::expr accepted = placed.failure == 0;
  return {{step + " has the verdict of D1 to D4", context().bool_val(true), placed.failure == verdict},
          {step + " has the exact place", accepted,
           placed.elements == shape.value && exact(placed.offset) == offset && exact(placed.bytes) == bytes &&
               exact(placed.cursor) == offset + bytes},
          keeps_invariant(step, accepted, cursor, {placed.offset}, placed.bytes, placed.cursor)};
}

template <Flaw kFlaw>
Theorems moment_theorems() {
  const z3::expr cursor = any_word("cursor");
  const z3::expr elements = any_word("elements");
  const auto placed = Steps<BitVectors<kFlaw>>::moments(cursor, elements);

  const z3::expr first = align(exact(cursor));
  const z3::expr bytes = exact(elements) * exact(4);
  const z3::expr second = align(first + bytes);
  const z3::expr verdict =
      first_broken({{too_large(first), Code::AlignmentOverflow},
                    {too_large(bytes), Code::ByteCountOverflow},
                    {too_large(first + bytes), Code::LearnerMomentExtentOverflow},
                    {too_large(second), Code::AlignmentOverflow},
                    {too_large(second + bytes), Code::LearnerMomentExtentOverflow},
                    {z3::ugt(exact(elements), exact(std::uint64_t{1} << 53)), Code::MomentDomainTooLarge}});
  const std::string step = "a pair of moments";
  const z3::expr accepted = placed.failure == 0;
  return {{step + " has the verdict of D5 to D10", context().bool_val(true), placed.failure == verdict},
          {step + " has the exact place", accepted,
           exact(placed.first) == first && exact(placed.second) == second && exact(placed.bytes) == bytes &&
               exact(placed.cursor) == second + bytes},
          keeps_invariant(step, accepted, cursor, {placed.first, placed.second}, placed.bytes, placed.cursor)};
}

}  // namespace ckpt::proofs
