#include "trainer/text/pattern.h"

#define PCRE2_CODE_UNIT_WIDTH 8
#include <pcre2.h>

#include <algorithm>
#include <array>
#include <cctype>
#include <limits>
#include <new>

namespace ckpt {
namespace {

constexpr std::size_t kNone = std::string_view::npos;

PCRE2_SPTR units(std::string_view text) { return reinterpret_cast<PCRE2_SPTR>(text.data()); }

std::string error_text(int error) {
  std::array<char, 256> text{};
  pcre2_get_error_message(error, reinterpret_cast<PCRE2_UCHAR*>(text.data()), text.size());
  return text.data();
}

// Each of these gives the length of the construct at the front of `rest`, or 0 if it is not common to both libraries.

// Of properties only the general categories: to PCRE2 a script includes its extensions.
std::size_t common_escape(std::string_view rest) {
  if (rest.size() < 2) return 0;
  if (rest.starts_with("\\p{") || rest.starts_with("\\P{")) {
    const std::size_t length = rest.find('}') + 1;
    return (length == 5 || length == 6) && std::string_view("CLMNPSZ").find(rest[3]) != kNone ? length : 0;
  }
  const bool known = std::string_view("dDfnrsSt").find(rest[1]) != kNone;
  return known || rest[1] == ' ' || std::ispunct(static_cast<unsigned char>(rest[1])) != 0 ? 2 : 0;
}

// Nothing looks behind, so a search may start from a text's rest.
std::size_t common_group(std::string_view rest) {
  for (const std::string_view opening : {"(?:", "(?i:", "(?=", "(?!", "(?>"}) {
    if (rest.starts_with(opening)) return opening.size();
  }
  return rest.starts_with("(?") || rest.starts_with("(*") ? 0 : 1;
}

// To Oniguruma {,n} is a count too, and a + or ? after a count may be a further repetition.
std::size_t common_count(std::string_view rest) {
  const std::size_t end = rest.find_first_not_of("0123456789,", 1);
  if (end == kNone || rest[end] != '}' || end == 1 || rest[1] == ',') return 0;
  return rest.substr(end + 1).starts_with('+') || rest.substr(end + 1).starts_with('?') ? 0 : end + 1;
}

std::size_t common_construct(std::string_view rest, bool in_class) {
  if (rest.front() == '\\') return common_escape(rest);
  if (in_class) return rest.front() == '[' || rest.starts_with("&&") ? 0 : 1;
  if (rest.front() == '(') return common_group(rest);
  if (rest.front() == '{') return common_count(rest);
  return rest.front() == '^' || rest.front() == '$' || rest.starts_with("[]") || rest.starts_with("[^]") ? 0 : 1;
}

}  // namespace

Result<Pattern> Pattern::compile(std::string_view oniguruma) {
  std::string source;
  bool in_class = false;
  for (std::string_view rest = oniguruma; !rest.empty();) {
    const std::string_view construct = rest.substr(0, common_construct(rest, in_class));
    if (construct.empty()) {
      return fail(Code::Unsupported, "the syntax at \"{}\" in the tokenizer's pattern is not implemented.",
                  rest.substr(0, 16));
    }
    in_class = construct == "[" || (in_class && construct != "]");
    // PCRE2's own \s has U+180E too.
    source += construct == "\\s" ? "\\p{White_Space}" : construct == "\\S" ? "\\P{White_Space}" : construct;
    rest.remove_prefix(construct.size());
  }
  return compile_pcre2(source);
}

Result<Pattern> Pattern::compile_pcre2(std::string_view source) {
  int error = 0;
  PCRE2_SIZE offset = 0;
  Pattern pattern;
  pattern.code_.reset(pcre2_compile(units(source), source.size(), PCRE2_UTF | PCRE2_UCP | PCRE2_NO_AUTO_CAPTURE, &error,
                                    &offset, nullptr),
                      pcre2_code_free);
  if (!pattern.code_) return fail(Code::MalformedFile, "the tokenizer's pattern is faulty: {}.", error_text(error));
  std::uint32_t matches_empty = 0;
  pcre2_pattern_info(pattern.code_.get(), PCRE2_INFO_MATCHEMPTY, &matches_empty);
  if (matches_empty != 0) {
    return fail(Code::Unsupported, "a tokenizer's pattern that can match the empty text is not implemented.");
  }
  pcre2_jit_compile(pattern.code_.get(), PCRE2_JIT_COMPLETE);  // where it fails, the pattern is interpreted
  return pattern;
}

Matcher::Matcher(std::size_t text_bytes)
    : context_(pcre2_match_context_create(nullptr), pcre2_match_context_free),
      data_(pcre2_match_data_create(1, nullptr), pcre2_match_data_free) {
  if (!context_ || !data_) throw std::bad_alloc();
  // The usual patterns go back and forth over a run of spaces a few times.
  const std::size_t steps = 100'000 + 32 * text_bytes;
  pcre2_set_match_limit(context_.get(), std::min<std::size_t>(steps, std::numeric_limits<std::uint32_t>::max()));
}

Result<std::string_view> Matcher::find(const Pattern& pattern, std::string_view text) const {
  if (text.empty()) return text;
  const int outcome =
      pcre2_match(pattern.code_.get(), units(text), text.size(), 0, PCRE2_NO_UTF_CHECK, data_.get(), context_.get());
  if (outcome == PCRE2_ERROR_NOMATCH) return text.substr(text.size());
  if (outcome < 0) {
    return fail(Code::Unsupported, "the tokenizer's pattern cannot split the text at \"{}\": {}.", text.substr(0, 32),
                error_text(outcome));
  }
  const PCRE2_SIZE* bounds = pcre2_get_ovector_pointer(data_.get());
  return text.substr(bounds[0], bounds[1] - bounds[0]);
}

}  // namespace ckpt
