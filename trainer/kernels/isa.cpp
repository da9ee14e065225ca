#include "trainer/kernels/isa.h"

#include <array>
#include <atomic>
#include <cstdlib>

#include "trainer/kernels/kernel_set.h"

namespace ckpt {
namespace kernels {
namespace {

constexpr std::array<std::string_view, 4> kBestFirst{"avx512_bf16", "avx512", "avx2", "baseline"};

const KernelSet* best_from(std::size_t rank) {
  const std::array sets{avx512_bf16_kernels(), avx512_kernels(),
                        avx2_kernels() != nullptr ? avx2_kernels() : neon_kernels(), baseline_kernels()};
  while (sets[rank] == nullptr) ++rank;
  return sets[rank];
}

std::atomic<const KernelSet*>& active() {
  static std::atomic<const KernelSet*> set{best_from(0)};
  return set;
}

}  // namespace

const KernelSet& active_kernels() { return *active(); }
void use_kernels(const KernelSet& set) { active() = &set; }

}  // namespace kernels

Status select_isa(std::string_view cap) {
  using kernels::kBestFirst;
  if (cap == "neon") cap = "avx2";
  const auto* const found = cap.empty() ? kBestFirst.begin() : std::find(kBestFirst.begin(), kBestFirst.end(), cap);
  if (found == kBestFirst.end()) {
    return fail(
        Code::BadUsage,
        "CKPT_ISA is '{}', which is no instruction set. Use avx512_bf16, avx512, avx2, neon or baseline, or unset it.",
        cap);
  }
  kernels::use_kernels(*kernels::best_from(found - kBestFirst.begin()));
  return {};
}

Status select_isa_from_environment() {
  const char* const cap = std::getenv("CKPT_ISA");
  return select_isa(cap != nullptr ? cap : "");
}

std::string_view isa_name() { return kernels::active_kernels().name; }

}  // namespace ckpt
