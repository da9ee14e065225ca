// Hands the theorems to Z3, and runs the same steps on every input of 8-bit words.
#include <doctest/doctest.h>

#include <set>

#include "format/layout/dtype.h"
#include "specs/proofs/theorems.h"

namespace ckpt::proofs {
namespace {

std::set<std::uint64_t> all_widths() {
  std::set<std::uint64_t> widths;
  for (int dtype = 0; dtype <= static_cast<int>(DType::c128); ++dtype) {
    widths.insert(dtype_width(static_cast<DType>(dtype)));
  }
  return widths;
}

// "unsat", "unknown", or "sat" and the values.
std::string solve(const z3::expr& formula) {
  z3::solver solver(context());
  solver.add(formula);
  const z3::check_result result = solver.check();
  if (result != z3::sat) return result == z3::unsat ? "unsat" : "unknown";
  return "sat " + std::string(Z3_model_to_string(context(), solver.get_model()));
}

void prove(const Theorems& theorems) {
  for (const Theorem& theorem : theorems) {
    INFO(theorem.name);
    CHECK(solve(theorem.given && !theorem.claim) == "unsat");
    CHECK_MESSAGE(solve(theorem.given).starts_with("sat"), "it holds only because nothing meets its premise");
  }
}

bool refuted(const Theorem& theorem) { return solve(theorem.given && !theorem.claim).starts_with("sat"); }

TEST_CASE("a shape of any rank is refused exactly when its product does not fit") {
  prove(shape_theorems<Flaw::none>());
}

TEST_CASE("a parameter is placed exactly when it fits, and keeps the invariant") {
  for (const std::uint64_t width : all_widths()) prove(parameter_theorems<Flaw::none>(width));
}

TEST_CASE("moments are placed exactly when they fit, and keep the invariant") { prove(moment_theorems<Flaw::none>()); }

TEST_CASE("a broken step yields a counterexample") {
  enum { verdict, place, invariant };
  CHECK(refuted(shape_theorems<Flaw::loose_comparison>().front()));
  CHECK(refuted(shape_theorems<Flaw::unchecked_product>().back()));
  CHECK(refuted(parameter_theorems<Flaw::loose_comparison>(4)[verdict]));
  CHECK(refuted(parameter_theorems<Flaw::unchecked_product>(2)[place]));
  CHECK(refuted(parameter_theorems<Flaw::signed_comparison>(1)[invariant]));
  CHECK(refuted(moment_theorems<Flaw::larger_domain>()[verdict]));
  CHECK(refuted(moment_theorems<Flaw::half_alignment>()[place]));
  CHECK(refuted(moment_theorems<Flaw::half_alignment>()[invariant]));
}

using Narrow = Steps<NativeWords<std::uint8_t, 4>>;
constexpr unsigned kEnd = 256;

unsigned round_up(unsigned offset) { return (offset + 63) / 64 * 64; }

unsigned first_unfit(std::initializer_list<std::pair<bool, Code>> rules) {
  for (const auto& [unfit, code] : rules) {
    if (unfit) return Narrow::verdict(code);
  }
  return 0;
}

bool parameter_is_right(unsigned cursor, const Narrow::Product& shape, unsigned elements, unsigned width) {
  const Narrow::Parameter placed = Narrow::parameter(cursor, shape, width);
  const unsigned offset = round_up(cursor);
  const unsigned bytes = elements * width;
  const unsigned verdict = first_unfit({{elements >= kEnd, Code::ElementCountOverflow},
                                        {offset >= kEnd, Code::AlignmentOverflow},
                                        {bytes >= kEnd, Code::ByteCountOverflow},
                                        {offset + bytes >= kEnd, Code::ParameterExtentOverflow}});
  return placed.failure == verdict && (verdict != 0 || (placed.elements == elements && placed.offset == offset &&
                                                        placed.bytes == bytes && placed.cursor == offset + bytes));
}

TEST_CASE("with 8-bit words, every shape of rank 3 and every parameter is placed as in exact arithmetic") {
  unsigned wrong = 0;
  for (unsigned all = 0; all < kEnd * kEnd * kEnd; ++all) {
    const unsigned a = all % kEnd;
    const unsigned b = all / kEnd % kEnd;
    const unsigned c = all / kEnd / kEnd;
    const Narrow::Product vector = Narrow::times(Narrow::no_dimensions(), a);
    wrong += !parameter_is_right(0, Narrow::times(Narrow::times(vector, b), c), a * b * c, 1);
    wrong += !parameter_is_right(b, vector, a, c);
  }
  CHECK(wrong == 0);
}

TEST_CASE("with 8-bit words, every pair of moments is placed as in exact arithmetic") {
  std::set<unsigned> verdicts;
  for (unsigned all = 0; all < kEnd * kEnd; ++all) {
    const unsigned cursor = all % kEnd;
    const unsigned elements = all / kEnd;
    const unsigned first = round_up(cursor);
    const unsigned bytes = 4 * elements;
    const unsigned second = round_up(first + bytes);
    const unsigned verdict = first_unfit({{first >= kEnd, Code::AlignmentOverflow},
                                          {bytes >= kEnd, Code::ByteCountOverflow},
                                          {first + bytes >= kEnd, Code::LearnerMomentExtentOverflow},
                                          {second >= kEnd, Code::AlignmentOverflow},
                                          {second + bytes >= kEnd, Code::LearnerMomentExtentOverflow},
                                          {elements > 16, Code::MomentDomainTooLarge}});
    const Narrow::Moments placed = Narrow::moments(cursor, elements);
    REQUIRE(placed.failure == verdict);
    REQUIRE((verdict != 0 || (placed.first == first && placed.second == second && placed.bytes == bytes &&
                              placed.cursor == second + bytes)));
    verdicts.insert(verdict);
  }
  CHECK(verdicts.size() == 5);
}

}  // namespace
}  // namespace ckpt::proofs
