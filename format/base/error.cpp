#include "format/base/error.h"

#include <fmt/format.h>

#include <array>

#include "format/base/text.h"

namespace ckpt {
namespace {

struct CodeInfo {
  std::string_view name;
  Fault fault;
};

#define CKPT_CODE(name, fault) CodeInfo{#name, Fault::fault},
constexpr std::array kCodes{CKPT_CODES(CKPT_CODE)};
#undef CKPT_CODE

}  // namespace

std::string_view code_name(Code code) { return kCodes.at(static_cast<std::size_t>(code)).name; }

Fault fault_of(Code code) { return kCodes.at(static_cast<std::size_t>(code)).fault; }

std::string describe(const Error& error) {
  const std::string place = error.path.empty() ? "" : printable(error.path) + ": ";
  return fmt::format("{}{}: {}", place, code_name(error.code), error.message);
}

}  // namespace ckpt
