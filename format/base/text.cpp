#include "format/base/text.h"

#include <fmt/format.h>

#include <algorithm>
#include <boost/algorithm/hex.hpp>
#include <boost/locale/utf.hpp>
#include <charconv>
#include <cmath>
#include <iterator>

namespace ckpt {
namespace {

namespace utf = boost::locale::utf;

// Consumes one character, or one byte if the text there is not UTF-8.
std::optional<char32_t> next_character(std::string_view& text) {
  const char* end = text.data();
  const utf::code_point point = utf::utf_traits<char>::decode(end, text.data() + text.size());
  const bool valid = point != utf::illegal && point != utf::incomplete;
  text.remove_prefix(valid ? end - text.data() : 1);
  return valid ? std::optional<char32_t>(point) : std::nullopt;
}

bool steers_a_terminal(char32_t point) {
  return (point >= 0x80 && point < 0xa0) || (point >= 0x2028 && point <= 0x202e) ||
         (point >= 0x2066 && point <= 0x2069);
}

}  // namespace

bool is_utf8(std::string_view text) {
  while (!text.empty()) {
    if (!next_character(text)) return false;
  }
  return true;
}

std::string printable(std::string_view text) {
  std::string out;
  while (!text.empty()) {
    const char* start = text.data();
    const std::optional<char32_t> point = next_character(text);
    if (point == U'\n') {
      out += "\\n";
    } else if (!point || *point < 0x20 || *point == 0x7f) {
      out += fmt::format("\\x{:02x}", static_cast<unsigned char>(*start));
    } else if (steers_a_terminal(*point)) {
      out += fmt::format("\\u{:04x}", static_cast<std::uint32_t>(*point));
    } else {
      out.append(start, text.data());
    }
  }
  return out;
}

std::string with_commas(std::uint64_t number) {
  std::string digits = std::to_string(number);
  for (std::size_t end = digits.size(); end > 3; end -= 3) digits.insert(end - 3, 1, ',');
  return digits;
}

std::string human_bytes(std::uint64_t bytes) {
  if (bytes < 1000) return fmt::format("{} B", bytes);
  double scaled = static_cast<double>(bytes) / 1000;
  std::string_view units = "kMGTPE";
  for (; scaled >= 999.5; scaled /= 1000) units.remove_prefix(1);
  return fmt::format("{:.3g} {}B", scaled, units.front());
}

NumberedName split_at_number(std::string_view name) {
  for (std::size_t start = 0; start < name.size();) {
    const std::size_t end = std::min(name.find('.', start), name.size());
    const std::string_view component = name.substr(start, end - start);
    const std::optional<std::uint64_t> number = parse_count(component);
    if (number && std::to_string(*number) == component) return {name.substr(0, start), number, name.substr(end)};
    start = end + 1;
  }
  return {name, std::nullopt, ""};
}

std::string to_hex(std::string_view bytes) {
  std::string hex;
  boost::algorithm::hex_lower(bytes.begin(), bytes.end(), std::back_inserter(hex));
  return hex;
}

std::optional<std::string> from_hex(std::string_view hex) {
  std::string bytes;
  try {
    boost::algorithm::unhex(hex.begin(), hex.end(), std::back_inserter(bytes));
  } catch (const boost::algorithm::hex_decode_error&) {
    return std::nullopt;
  }
  return bytes;
}

std::optional<std::uint64_t> parse_count(std::string_view digits) {
  std::uint64_t number = 0;
  const char* end = digits.data() + digits.size();
  const std::from_chars_result parsed = std::from_chars(digits.data(), end, number);
  if (parsed.ec != std::errc() || parsed.ptr != end) return std::nullopt;
  return number;
}

std::optional<double> parse_amount(std::string_view text) {
  double number = 0;
  const char* end = text.data() + text.size();
  const std::from_chars_result parsed = std::from_chars(text.data(), end, number);
  if (parsed.ec != std::errc() || parsed.ptr != end || !std::isfinite(number) || number < 0) return std::nullopt;
  return number;
}

std::string some_of(const std::vector<std::string>& names) {
  constexpr std::size_t kMostShown = 6;
  std::string text;
  for (std::size_t index = 0; index < std::min(names.size(), kMostShown); ++index) {
    text += (index == 0 ? "" : ", ") + printable(names[index]);
  }
  return names.size() > kMostShown ? text + " and " + with_commas(names.size() - kMostShown) + " more" : text;
}

}  // namespace ckpt
