// One HTTP request, by libcurl, signed as AWS wants it. Connections are kept for the next.
#pragma once

#include <map>

#include "format/io/aws_settings.h"

namespace ckpt {

struct HttpRequest {
  std::string method;
  // libcurl 7.88 signs it as it is, so it must be in canonical form: all escaped, and the query sorted.
  std::string url;
  std::vector<std::string> headers;  // no name may be the start of another, which that version sorts wrongly
  std::span<const std::byte> body;
  std::span<std::byte> out;  // for the body of a success, if it is not empty
  unsigned stall_seconds;    // without a byte in either direction
  // If it is interrupted once the server has all of it, its reply is still awaited so long, and returned if it comes.
  unsigned grace_seconds = 0;
};

struct HttpReply {
  long status = 0;
  std::map<std::string, std::string> headers;  // by names in lower case
  std::string body;
  std::uint64_t count = 0;  // in `out`
  unsigned sendings = 0;    // libcurl itself sends again if a connection that it had kept turns out to be dead
};

// Any reply is a success. Fails with NotFound if nothing answers there, and with Interrupted if an answer breaks off.
[[nodiscard]] Result<HttpReply> send_http(const HttpRequest& request, const AwsSettings& settings, const AwsKeys& keys);

// All but letters, digits and -._~ become %XX.
[[nodiscard]] std::string url_escaped(std::string_view text);
[[nodiscard]] std::string url_unescaped(std::string_view text);
// In seconds since 1970.
[[nodiscard]] std::optional<double> parse_http_time(const std::string& text);

// The names and versions of what makes the requests.
[[nodiscard]] std::string http_library();

}  // namespace ckpt
