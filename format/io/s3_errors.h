// What a refusal by S3 means to the user.
#pragma once

#include "format/io/http.h"

namespace ckpt {

struct S3Refusal {
  const HttpReply& reply;
  std::string code, message, region;  // from its body, if it has such
};

[[nodiscard]] bool is_about_expired_keys(const S3Refusal& refusal);

// With the codes of ObjectStore::attempt. The store's own words are quoted without the keys.
[[nodiscard]] Failure explain(const S3Refusal& refusal, const std::string& bucket, const AwsSettings& settings,
                              const AwsKeys& keys);

}  // namespace ckpt
