// What AWS's usual variables and shared files say. No metadata service is ever asked, and no error shows a key.
#pragma once

#include "format/io/file_system.h"

namespace ckpt {

struct AwsKeys {
  std::string id, secret, token;  // without an ID, requests go unsigned
  std::string origin;             // for messages
};

// The variables are read once, by from_environment().
class AwsSettings {
 public:
  [[nodiscard]] static Result<AwsSettings> from_environment();

  // Keys from a file or a command are fetched again as they change or near their end; and at once if the store has
  // called the last ones `expired`. Thread-safe.
  [[nodiscard]] Result<AwsKeys> keys(bool expired) const;

  std::string endpoint;  // empty for AWS's own
  std::string region, ca_bundle;
  std::string addressing;  // "path", "virtual" or empty
  std::optional<unsigned> attempts;
  unsigned stall_seconds = 30;

 private:
  AwsKeys of_variables_;
  std::string profile_;
  Path config_file_, credentials_file_;
  bool had_keys_ = false;
};

// In seconds since 1970, of a time such as 2030-01-31T12:00:00.000Z.
[[nodiscard]] std::optional<double> parse_iso_time(const std::string& text);

}  // namespace ckpt
