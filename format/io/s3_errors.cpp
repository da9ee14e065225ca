#include "format/io/s3_errors.h"

#include <algorithm>
#include <boost/algorithm/string/replace.hpp>
#include <boost/algorithm/string/trim.hpp>
#include <cmath>
#include <ctime>

namespace ckpt {
namespace {

bool is_among(const std::string& code, std::initializer_list<std::string_view> codes) {
  return std::ranges::count(codes, code) != 0;
}

std::string header_of(const HttpReply& reply, const std::string& name) {
  return reply.headers.contains(name) ? reply.headers.at(name) : "";
}

std::string quoted(const S3Refusal& refusal, const AwsKeys& keys) {
  constexpr std::size_t kLongest = 300;
  std::string words = refusal.code + (refusal.message.empty() ? "" : ": " + refusal.message);
  for (const std::string& key : {keys.token, keys.secret, keys.id}) {
    if (!key.empty()) boost::replace_all(words, key, "...");
  }
  words = boost::trim_right_copy_if(words.substr(0, kLongest), boost::is_any_of(". "));
  return fmt::format("{}{}{}", refusal.reply.status, words.empty() ? "" : ", ", words);
}

bool may_pass(const S3Refusal& refusal) {
  const long status = refusal.reply.status;
  if (is_among(refusal.code, {"InvalidPart", "InvalidPartOrder", "EntityTooSmall", "AccessDenied"})) return false;
  return status == 200 || status == 408 || status == 409 || status == 429 || (status >= 500 && status != 501) ||
         is_among(refusal.code, {"RequestTimeout", "IncompleteBody", "BadDigest", "XAmzContentChecksumMismatch"});
}

std::optional<Failure> about_the_request(const S3Refusal& refusal, const AwsSettings& settings, const AwsKeys& keys) {
  const std::string region = refusal.region.empty() ? header_of(refusal.reply, "x-amz-bucket-region") : refusal.region;
  if (refusal.reply.status / 100 == 3 ||
      is_among(refusal.code, {"InvalidRegion", "IllegalLocationConstraintException"}) ||
      (refusal.code == "AuthorizationHeaderMalformed" && !region.empty() && region != settings.region)) {
    if (region.empty() || region == settings.region) {
      return fail(Code::WrongRegion,
                  "the bucket is not in the region {}, or not at this endpoint ({}). See AWS_REGION.", settings.region,
                  quoted(refusal, keys));
    }
    return fail(Code::WrongRegion, "the bucket is in the region {}, and not in {}. Set AWS_REGION={}.", region,
                settings.region, region);
  }
  if (refusal.code == "RequestTimeTooSkewed") {
    const auto now = static_cast<double>(std::time(nullptr));
    const double ahead = now - parse_http_time(header_of(refusal.reply, "date")).value_or(now);
    return fail(Code::ClockSkew, "this machine's clock is {} the store's, which therefore refuses it. Set the clock.",
                std::abs(ahead) < 60
                    ? std::string("too far from")
                    : say("{:.0f} minutes {}", std::abs(ahead) / 60, ahead > 0 ? "ahead of" : "behind"));
  }
  return std::nullopt;
}

Failure about_the_keys(const S3Refusal& refusal, const AwsKeys& keys) {
  constexpr Code kCode = Code::PermissionDenied;
  if (keys.id.empty()) {
    return fail(kCode,
                "the store wants keys, and none were found. Set AWS_ACCESS_KEY_ID and AWS_SECRET_ACCESS_KEY, "
                "or AWS_PROFILE. A machine's role needs a credential_process: see docs/storage.md.");
  }
  if (refusal.code == "InvalidAccessKeyId")
    return fail(kCode, "the store does not know the access key from {}.", keys.origin);
  if (refusal.code == "SignatureDoesNotMatch") return fail(kCode, "the secret key from {} is wrong.", keys.origin);
  if (is_about_expired_keys(refusal))
    return fail(kCode, "the session token from {} has expired or is wrong.", keys.origin);
  return fail(kCode, "the keys from {} may not do this ({}).", keys.origin, quoted(refusal, keys));
}

}  // namespace

bool is_about_expired_keys(const S3Refusal& refusal) {
  return is_among(refusal.code, {"ExpiredToken", "TokenRefreshRequired", "InvalidToken", "InvalidTokenId"});
}

Failure explain(const S3Refusal& refusal, const std::string& bucket, const AwsSettings& settings, const AwsKeys& keys) {
  const long status = refusal.reply.status;
  if (is_among(refusal.code, {"NoSuchBucket", "InvalidBucketName"})) {
    return fail(Code::NoSuchBucket, "{} has no bucket named {}. Make it first, or see AWS_ENDPOINT_URL.",
                settings.endpoint.empty() ? "AWS" : settings.endpoint, bucket);
  }
  if (refusal.code == "NoSuchKey") return fail(Code::NotFound, "there is no such object.");
  if (refusal.code == "NoSuchUpload") {
    return fail(Code::NotFound, "the upload is gone. Another writer, or a rule of the bucket, has aborted it.");
  }
  if (status == 412) return fail(Code::AlreadyExists, "the object has changed.");
  if (std::optional<Failure> wrong = about_the_request(refusal, settings, keys)) return *wrong;
  if (status == 507 || refusal.code.ends_with("QuotaExceeded")) {
    return fail(Code::DiskFull, "the store is full ({}).", quoted(refusal, keys));
  }
  if (status == 401 || status == 403 || is_about_expired_keys(refusal)) return about_the_keys(refusal, keys);
  const Code code = may_pass(refusal) ? Code::Interrupted : status == 501 ? Code::UnfitFileSystem : Code::IoError;
  return fail(code, "the store answers {}.", quoted(refusal, keys));
}

}  // namespace ckpt
