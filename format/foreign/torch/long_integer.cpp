#include "format/foreign/torch/long_integer.h"

#include <boost/multiprecision/cpp_int.hpp>

namespace ckpt::foreign {

using Integer = boost::multiprecision::number<boost::multiprecision::cpp_int_backend<>, boost::multiprecision::et_off>;

Result<Value> decode_long(std::string_view bytes) {
  std::optional<Value> value;
  if (bytes.size() < Value::kMaxDigits / 2) {
    Integer number = !bytes.empty() && static_cast<signed char>(bytes.back()) < 0 ? -1 : 0;
    for (std::size_t index = bytes.size(); index-- > 0;)
      number = number * 256 + static_cast<unsigned char>(bytes[index]);
    value = Value::integer(number.str());
  }
  if (!value) return fail(Code::InvalidValue, "an integer has more digits than the limit of {}.", Value::kMaxDigits);
  return std::move(*value);
}

std::string encode_long(const std::string& decimal) {
  Integer number(decimal);
  std::string bytes;
  for (;;) {
    const int low = (static_cast<int>(number % 256) + 256) % 256;
    bytes += static_cast<char>(low);
    number = (number - low) / 256;
    if (number == (low < 128 ? 0 : -1)) return bytes;
  }
}

}  // namespace ckpt::foreign
