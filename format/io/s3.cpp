#include "format/io/s3.h"

#include <libdeflate.h>

#include <boost/algorithm/string.hpp>
#include <boost/archive/iterators/base64_from_binary.hpp>
#include <boost/archive/iterators/transform_width.hpp>
#include <boost/endian/buffers.hpp>
#include <boost/property_tree/xml_parser.hpp>
#include <sstream>

#include "format/io/files.h"
#include "format/io/per_process.h"
#include "format/io/s3_errors.h"

namespace ckpt {
namespace {

using Xml = boost::property_tree::ptree;
using Verb = StoreRequest::Kind;

constexpr const char* kTagHeader = "x-amz-meta-ckpt-upload";

struct Address {
  std::string bucket, key;
};

Result<Address> address_of(const Path& path) {
  constexpr std::size_t kLongestKey = 1024;
  const std::string rest = path.native().substr(path.native().find("://") == 2 ? 5 : 4);
  const std::size_t slash = std::min(rest.find('/'), rest.size());
  Address address{rest.substr(0, slash), rest.substr(std::min(slash + 1, rest.size()))};
  if (address.bucket.empty() || address.bucket.starts_with('.') ||
      !boost::all(address.bucket, boost::is_alnum(std::locale::classic()) || boost::is_any_of(".-_"))) {
    return fail(Code::NoSuchBucket, "\"{}\" cannot be a bucket's name. The form is s3://BUCKET/KEY.", address.bucket);
  }
  if (address.key.size() > kLongestKey || !is_utf8(address.key)) {
    return fail(Code::UnfitFileSystem, "a key must be UTF-8, of at most {} bytes.", kLongestKey);
  }
  return address;
}

// Empty unless it is XML.
Xml parse_xml(const std::string& text) {
  Xml document;
  std::istringstream stream(boost::trim_left_copy(text));
  try {
    boost::property_tree::read_xml(stream, document);
  } catch (const boost::property_tree::xml_parser_error&) {
    document.clear();
  }
  return document;
}

std::string text_at(const Xml& node, const char* path) { return node.get(path, ""); }

std::string checksum_of(std::span<const std::byte> bytes) {
  using Base64 = boost::archive::iterators::base64_from_binary<
      boost::archive::iterators::transform_width<const unsigned char*, 6, 8>>;
  const boost::endian::big_uint32_buf_t crc(bytes.empty() ? 0 : libdeflate_crc32(0, bytes.data(), bytes.size()));
  return std::string(Base64(crc.data()), Base64(crc.data() + sizeof crc)) + "==";
}

std::string completion_of(std::span<const UploadedPart> parts) {
  Xml list;
  for (const UploadedPart& part : parts) {
    Xml& entry = list.add_child("CompleteMultipartUpload.Part", {});
    entry.put("ChecksumCRC32", part.checksum);
    entry.put("ETag", part.etag);
    entry.put("PartNumber", part.number);
  }
  list.put("CompleteMultipartUpload.<xmlattr>.xmlns", "http://s3.amazonaws.com/doc/2006-03-01/");
  std::ostringstream text;
  boost::property_tree::write_xml(text, list);
  return text.str();
}

// A request in S3's words.
struct Call {
  Call(const StoreRequest& request, const std::string& wanted) : key(wanted), body(request.body) {
    if (request.etag) headers.push_back(request.etag->empty() ? "If-None-Match: *" : "If-Match: " + *request.etag);
    switch (request.kind) {
      case Verb::get:
        if (!request.out.empty()) {
          headers.push_back(fmt::format("Range: bytes={}-{}", request.offset, request.offset + request.out.size() - 1));
        }
        break;
      case Verb::put_part:
        query = {{"partNumber", std::to_string(request.part)}, {"uploadId", request.upload}};
        [[fallthrough]];
      case Verb::put:
        method = "PUT";
        checksum = checksum_of(body);
        headers.push_back("x-amz-checksum-crc32: " + checksum);
        break;
      case Verb::abort_upload:
        query = {{"uploadId", request.upload}};
        [[fallthrough]];
      case Verb::remove:
        method = "DELETE";
        break;
      case Verb::begin_upload:
        method = "POST";
        query = {{"uploads", ""}};
        headers = {"Content-Type: application/octet-stream", "x-amz-checksum-algorithm: CRC32",
                   fmt::format("{}: {}", kTagHeader, request.upload)};
        answer = "InitiateMultipartUploadResult";
        break;
      case Verb::complete_upload:
        method = "POST";
        query = {{"uploadId", request.upload}};
        headers = {"Content-Type: application/xml"};
        body = bytes_of(xml = completion_of(request.parts));
        answer = "CompleteMultipartUploadResult";
        break;
      case Verb::list:
      case Verb::list_uploads:
        ask_for_listing(request);
    }
  }
  Call(const Call&) = delete;

  void ask_for_listing(const StoreRequest& request) {
    query = {{"encoding-type", "url"}, {"prefix", std::exchange(key, "")}};
    const std::size_t line = request.page.find('\n');
    if (request.kind == Verb::list) {
      query.insert({{"delimiter", "/"}, {"list-type", "2"}});
      if (request.first_only) query["max-keys"] = "1";
      if (!request.page.empty()) query["continuation-token"] = request.page;
    } else {
      query["uploads"] = "";
      if (!request.page.empty()) {
        query.insert(
            {{"upload-id-marker", request.page.substr(0, line)}, {"key-marker", request.page.substr(line + 1)}});
      }
    }
    answer = request.kind == Verb::list ? "ListBucketResult" : "ListMultipartUploadsResult";
  }

  std::string method = "GET", key, checksum, xml;
  std::map<std::string, std::string> query;
  std::vector<std::string> headers;
  std::span<const std::byte> body;
  const char* answer = nullptr;  // the element that a success has
};

void read_listing(const Xml& listing, const std::string& prefix, double now, StoreReply& reply) {
  const auto key_at = [is_escaped = text_at(listing, "EncodingType") == "url"](const Xml& node, const char* path) {
    return is_escaped ? url_unescaped(boost::replace_all_copy(text_at(node, path), "+", " ")) : text_at(node, path);
  };
  for (const auto& [kind, entry] : listing) {
    const std::string key = key_at(entry, kind == "CommonPrefixes" ? "Prefix" : "Key");
    if (!key.starts_with(prefix)) continue;
    const std::string name = key.substr(prefix.size());
    if (kind == "Contents" || kind == "CommonPrefixes") reply.names.push_back(name.substr(0, name.find('/')));
    if (kind != "Upload") continue;
    reply.uploads.push_back(
        {name, text_at(entry, "UploadId"), now - parse_iso_time(text_at(entry, "Initiated")).value_or(now)});
  }
  if (text_at(listing, "IsTruncated") != "true") return;
  reply.next_page = listing.count("NextContinuationToken") != 0
                        ? text_at(listing, "NextContinuationToken")
                        : text_at(listing, "NextUploadIdMarker") + "\n" + key_at(listing, "NextKeyMarker");
}

Result<StoreReply> read_object(const StoreRequest& request, HttpReply& http, StoreReply reply) {
  const std::string& range = http.headers["content-range"];
  reply.count = http.count;
  reply.object_bytes = http.count + http.body.size();
  reply.bytes = std::move(http.body);
  reply.modified = parse_http_time(http.headers["last-modified"]);
  reply.upload = http.headers[kTagHeader];
  if (http.status == 206) reply.object_bytes = parse_count(range.substr(range.find('/') + 1)).value_or(0);
  const std::uint64_t left = reply.object_bytes - std::min(reply.object_bytes, request.offset);
  if (http.status == 206 ? range.starts_with(fmt::format("bytes {}-", request.offset)) &&
                               reply.count == std::min<std::uint64_t>(request.out.size(), left)
                         : request.offset == 0) {
    return reply;
  }
  return fail(Code::Interrupted, "the store sends other bytes than it was asked for.");
}

struct HasAnswered : std::atomic<bool> {};

class S3 final : public ObjectStore {
 public:
  explicit S3(AwsSettings aws) : ObjectStore({aws.attempts.value_or(Settings().attempts)}), aws_(std::move(aws)) {}

 private:
  Result<StoreReply> attempt(const StoreRequest& request, unsigned number) override {
    const Address address = CKPT_TRY(address_of(request.path));
    const Call call(request, address.key);
    if (call.key.empty() && !call.query.contains("prefix")) {
      return fail(Code::NotFound, "this is a bucket. An object's name is s3://BUCKET/KEY.");
    }
    const AwsKeys keys = CKPT_TRY(aws_.keys(expired_.exchange(false)));
    HttpReply http = CKPT_TRY(exchange(request, call, address.bucket, keys, number));
    if (http.status == 416) return StoreReply();  // the object is empty
    StoreReply reply{http.headers["etag"], call.checksum};
    const bool succeeded = http.status / 100 == 2;
    if (succeeded && request.kind == Verb::get) return read_object(request, http, std::move(reply));
    const Xml document = parse_xml(http.body);
    if (!succeeded || document.count("Error") != 0 || (call.answer != nullptr && document.count(call.answer) == 0)) {
      const S3Refusal refusal{http, text_at(document, "Error.Code"), text_at(document, "Error.Message"),
                              text_at(document, "Error.Region")};
      Failure failure = explain(refusal, address.bucket, aws_, keys);
      if (number < kQuickAttempts && is_about_expired_keys(refusal)) {
        expired_ = true;
        failure.value().code = Code::Interrupted;
      }
      return failure;
    }
    reply.attempts = http.sendings;
    reply.upload = text_at(document, "InitiateMultipartUploadResult.UploadId");
    if (call.query.contains("prefix")) {
      read_listing(document.get_child(call.answer), address.key, parse_http_time(http.headers["date"]).value_or(0),
                   reply);
    }
    return reply;
  }

  // Where no store has ever answered, the endpoint is more likely wrong than down.
  Result<HttpReply> exchange(const StoreRequest& request, const Call& call, const std::string& bucket,
                             const AwsKeys& keys, unsigned number) const {
    const unsigned patience = request.kind == Verb::complete_upload ? 10 * aws_.stall_seconds : aws_.stall_seconds;
    // An upload that is begun unknown to us is never aborted, and a part that lands after the abort stays.
    const unsigned grace = request.kind == Verb::begin_upload || request.kind == Verb::put_part ? kGraceSeconds : 0;
    Result<HttpReply> reply = send_http(
        {call.method, url_of(call, bucket), call.headers, call.body, request.out, patience, grace}, aws_, keys);
    if (reply) per_process<HasAnswered>().store(true);
    if (reply || reply.error().code == Code::Cancelled) return reply;
    Error& error = reply.error();
    error.message = say("the request to {} has failed: ", endpoint()) + error.message;
    if (error.code == Code::NotFound) {
      error.code =
          number < kQuickAttempts || aws_.attempts || per_process<HasAnswered>() ? Code::Interrupted : Code::IoError;
    }
    return reply;
  }

  [[nodiscard]] std::string endpoint() const {
    if (!aws_.endpoint.empty()) return aws_.endpoint;
    return fmt::format("https://s3.{}.amazonaws.com{}", aws_.region, aws_.region.starts_with("cn-") ? ".cn" : "");
  }

  // AWS's certificates cover no bucket with a dot in its name.
  [[nodiscard]] std::string url_of(const Call& call, const std::string& bucket) const {
    const bool fits_a_host = boost::all(bucket, boost::is_from_range('a', 'z') || boost::is_any_of("0123456789-"));
    const bool in_host = aws_.addressing == "virtual" || (aws_.addressing != "path" && aws_.endpoint.empty());
    std::string url = in_host && fits_a_host ? boost::replace_first_copy(endpoint(), "://", "://" + bucket + ".") + "/"
                                             : endpoint() + "/" + bucket + (call.key.empty() ? "" : "/");
    url += boost::replace_all_copy(url_escaped(call.key), "%2F", "/");
    char separator = '?';
    for (const auto& [name, value] : call.query) url += std::exchange(separator, '&') + name + "=" + url_escaped(value);
    return url;
  }

  static constexpr unsigned kQuickAttempts = 4, kGraceSeconds = 5;

  AwsSettings aws_;
  std::atomic<bool> expired_ = false;
};

}  // namespace

Result<std::shared_ptr<ObjectStore>> connect_to_s3() {
  return std::make_shared<S3>(CKPT_TRY(AwsSettings::from_environment()));
}

}  // namespace ckpt
