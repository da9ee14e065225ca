#include "trainer/text/nfc.h"

#include <utf8proc.h>

#include <algorithm>
#include <array>
#include <boost/locale/utf.hpp>
#include <iterator>
#include <vector>

namespace ckpt {
namespace {

using Utf8 = boost::locale::utf::utf_traits<char>;

struct CodePoints {
  char32_t first, last;
};

// From U+0300 on, every character of Unicode 9 that has a combining class, decomposes or composes, and none that was
// assigned later. Unicode never changes how an assigned character normalizes, and utf8proc is shown no others, so its
// version does not matter. U+11A7 is inert, and left out because utf8proc 2.8 drops it after a Hangul syllable.
// clang-format off
constexpr CodePoints kNormalizedRanges[] = {
    {0x0300, 0x0374}, {0x037e, 0x037e}, {0x0385, 0x038a}, {0x038c, 0x038c}, {0x038e, 0x03a1}, {0x03a5, 0x04f9},
    {0x0591, 0x05c7}, {0x0610, 0x061a}, {0x0622, 0x06ed}, {0x0711, 0x074a}, {0x07eb, 0x07f3}, {0x0816, 0x082d},
    {0x0859, 0x085b}, {0x08d4, 0x095f}, {0x09bc, 0x09be}, {0x09c7, 0x09c7}, {0x09cb, 0x09cd}, {0x09d7, 0x09d7},
    {0x09dc, 0x09dd}, {0x09df, 0x09df}, {0x0a33, 0x0a33}, {0x0a36, 0x0a36}, {0x0a3c, 0x0a3c}, {0x0a4d, 0x0a4d},
    {0x0a59, 0x0a5b}, {0x0a5e, 0x0a5e}, {0x0abc, 0x0abc}, {0x0acd, 0x0acd}, {0x0b3c, 0x0b3e}, {0x0b47, 0x0b48},
    {0x0b4b, 0x0b4d}, {0x0b56, 0x0b57}, {0x0b5c, 0x0b5d}, {0x0b92, 0x0b94}, {0x0bbe, 0x0bbe}, {0x0bc6, 0x0bc7},
    {0x0bca, 0x0bcd}, {0x0bd7, 0x0bd7}, {0x0c46, 0x0c48}, {0x0c4d, 0x0c4d}, {0x0c55, 0x0c56}, {0x0cbc, 0x0cc2},
    {0x0cc6, 0x0cc8}, {0x0cca, 0x0ccd}, {0x0cd5, 0x0cd6}, {0x0d3e, 0x0d3e}, {0x0d46, 0x0d47}, {0x0d4a, 0x0d4d},
    {0x0d57, 0x0d57}, {0x0dca, 0x0dca}, {0x0dcf, 0x0dcf}, {0x0dd9, 0x0ddf}, {0x0e38, 0x0e3a}, {0x0e48, 0x0e4b},
    {0x0eb8, 0x0eb9}, {0x0ec8, 0x0ecb}, {0x0f18, 0x0f43}, {0x0f4d, 0x0f69}, {0x0f71, 0x0f93}, {0x0f9d, 0x0fb9},
    {0x0fc6, 0x0fc6}, {0x1025, 0x108d}, {0x1100, 0x1175}, {0x11a8, 0x11c2}, {0x135d, 0x135f}, {0x1714, 0x1714},
    {0x1734, 0x1734}, {0x17d2, 0x17dd}, {0x18a9, 0x18a9}, {0x1939, 0x193b}, {0x1a17, 0x1a18}, {0x1a60, 0x1a7c},
    {0x1a7f, 0x1a7f}, {0x1ab0, 0x1abd}, {0x1b05, 0x1b44}, {0x1b6b, 0x1b73}, {0x1baa, 0x1bf3}, {0x1c37, 0x1c37},
    {0x1cd0, 0x1cf4}, {0x1cf8, 0x1cf9}, {0x1dc0, 0x1df5}, {0x1dfb, 0x1f15}, {0x1f18, 0x1f1d}, {0x1f20, 0x1f45},
    {0x1f48, 0x1f4d}, {0x1f50, 0x1f57}, {0x1f59, 0x1f59}, {0x1f5b, 0x1f5b}, {0x1f5d, 0x1f5d}, {0x1f5f, 0x1f7d},
    {0x1f80, 0x1fb4}, {0x1fb6, 0x1fc4}, {0x1fc6, 0x1fd3}, {0x1fd6, 0x1fdb}, {0x1fdd, 0x1fef}, {0x1ff2, 0x1ff4},
    {0x1ff6, 0x1ffe}, {0x2000, 0x2001}, {0x20d0, 0x20f0}, {0x2126, 0x212b}, {0x2190, 0x232a}, {0x2adc, 0x2adc},
    {0x2cef, 0x2cf1}, {0x2d7f, 0x2d7f}, {0x2de0, 0x2dff}, {0x302a, 0x302f}, {0x3046, 0x3094}, {0x3099, 0x30fe},
    {0xa66f, 0xa6f1}, {0xa806, 0xa806}, {0xa8c4, 0xa8c4}, {0xa8e0, 0xa8f1}, {0xa92b, 0xa953}, {0xa9b3, 0xa9c0},
    {0xaab0, 0xaac1}, {0xaaf6, 0xaaf6}, {0xabed, 0xabed}, {0xac00, 0xd7a3}, {0xf900, 0xfa6d}, {0xfa70, 0xfad9},
    {0xfb1d, 0xfb36}, {0xfb38, 0xfb3c}, {0xfb3e, 0xfb3e}, {0xfb40, 0xfb41}, {0xfb43, 0xfb44}, {0xfb46, 0xfb4e},
    {0xfe20, 0xfe2f}, {0x101fd, 0x101fd}, {0x102e0, 0x102e0}, {0x10376, 0x1037a}, {0x10a0d, 0x10a0f},
    {0x10a38, 0x10a3a}, {0x10a3f, 0x10a3f}, {0x10ae5, 0x10ae6}, {0x11046, 0x11046}, {0x1107f, 0x110ba},
    {0x11100, 0x11134}, {0x11173, 0x11173}, {0x111c0, 0x111ca}, {0x11235, 0x11236}, {0x112e9, 0x112ea},
    {0x1133c, 0x1133e}, {0x11347, 0x11347}, {0x1134b, 0x1134d}, {0x11357, 0x11357}, {0x11366, 0x1136c},
    {0x11370, 0x11374}, {0x11442, 0x11446}, {0x114b0, 0x114c3}, {0x115af, 0x115af}, {0x115b8, 0x115c0},
    {0x1163f, 0x1163f}, {0x116b6, 0x116b7}, {0x1172b, 0x1172b}, {0x11c3f, 0x11c3f}, {0x16af0, 0x16af4},
    {0x16b30, 0x16b36}, {0x1bc9e, 0x1bc9e}, {0x1d15e, 0x1d1c0}, {0x1d242, 0x1d244}, {0x1e000, 0x1e006},
    {0x1e008, 0x1e018}, {0x1e01b, 0x1e021}, {0x1e023, 0x1e024}, {0x1e026, 0x1e02a}, {0x1e8d0, 0x1e8d6},
    {0x1e944, 0x1e94a}, {0x2f800, 0x2fa1d},
};
// clang-format on

bool may_change(char32_t point) {
  const CodePoints* range = std::ranges::lower_bound(kNormalizedRanges, point, {}, &CodePoints::last);
  return range != std::end(kNormalizedRanges) && range->first <= point;
}

// Below U+0300 a character is normal, and joins nothing before it. This holds for continuation bytes too.
bool is_below_marks(char byte) { return static_cast<unsigned char>(byte) < 0xcc; }

// Takes the next run that may change off `rest`, with all before it. It normalizes on its own. Empty at the end.
std::string_view next_run(std::string_view& rest) {
  const char* const end = rest.data() + rest.size();
  for (const char* next = rest.data(); (next = std::find_if_not(next, end, is_below_marks)) != end;) {
    const char *first = next, *last = next;
    while (next != end && may_change(Utf8::decode_valid(next))) last = next;
    if (last == first) continue;
    const char* base = first;
    while (base != rest.data() && Utf8::is_trail(*--base)) continue;
    rest = {last, end};
    return {is_below_marks(*base) ? base : first, last};
  }
  return rest = {};
}

int combining_class(utf8proc_int32_t point) { return utf8proc_get_property(point)->combining_class; }

// The result lies in `points`. Marks are sorted here, since utf8proc takes quadratic time over a long row of them.
std::string_view normalize(std::string_view run, std::vector<utf8proc_int32_t>& points) {
  constexpr auto kNfc = static_cast<utf8proc_option_t>(UTF8PROC_STABLE | UTF8PROC_COMPOSE);
  points.clear();
  for (const char *next = run.data(), *end = next + run.size(); next != end;) {
    std::array<utf8proc_int32_t, 4> parts;  // the longest canonical decomposition
    const auto point = static_cast<utf8proc_int32_t>(Utf8::decode_valid(next));
    const utf8proc_ssize_t count = utf8proc_decompose_char(point, parts.data(), parts.size(), kNfc, nullptr);
    std::copy_n(parts.begin(), count, std::back_inserter(points));
  }
  for (auto last = points.begin(); last != points.end();) {
    const auto first = std::find_if(last, points.end(), combining_class);
    last = std::find_if_not(first, points.end(), combining_class);
    if (last - first > 1) std::ranges::stable_sort(first, last, {}, combining_class);
  }
  const utf8proc_ssize_t count = std::ssize(points);
  points.push_back(0);  // room for the NUL that utf8proc ends with
  const utf8proc_ssize_t bytes = utf8proc_reencode(points.data(), count, kNfc);
  return {reinterpret_cast<const char*>(points.data()), static_cast<std::size_t>(bytes)};
}

}  // namespace

std::optional<std::string> changed_by_nfc(std::string_view text) {
  std::optional<std::string> changed;
  std::vector<utf8proc_int32_t> points;
  const char* copied = text.data();
  for (std::string_view rest = text, run; !(run = next_run(rest)).empty();) {
    const std::string_view normal = normalize(run, points);
    if (normal == run) continue;
    if (!changed) changed.emplace().reserve(text.size());
    changed->append(copied, run.data()).append(normal);
    copied = run.data() + run.size();
  }
  if (changed) changed->append(copied, text.data() + text.size());
  return changed;
}

}  // namespace ckpt
