#include "format/io/http.h"

#include <curl/curl.h>
#include <unistd.h>

#include <boost/algorithm/string/case_conv.hpp>
#include <boost/algorithm/string/trim.hpp>
#include <mutex>

#include "format/base/parallel.h"
#include "format/io/per_process.h"

namespace ckpt {
namespace {

using CurlText = std::unique_ptr<char, void (*)(void*)>;

// Each handle keeps its connections.
class Handles {
 public:
  Handles() { curl_global_init(CURL_GLOBAL_DEFAULT); }

  std::shared_ptr<CURL> take() {
    const std::lock_guard lock(mutex_);
    CURL* handle = idle_.empty() ? curl_easy_init() : idle_.back();
    if (handle == nullptr) throw std::bad_alloc();
    if (!idle_.empty()) idle_.pop_back();
    return {handle, [this](CURL* used) {
              curl_easy_reset(used);
              const std::lock_guard again(mutex_);
              idle_.push_back(used);
            }};
  }

 private:
  std::mutex mutex_;
  std::vector<CURL*> idle_;
};

// What libcurl's callbacks share.
struct Exchange {
  using Clock = std::chrono::steady_clock;

  static std::size_t give(char* data, std::size_t, std::size_t room, Exchange* self) {
    const std::span<const std::byte> rest = self->request.body.subspan(self->sent);
    const std::size_t count = std::min(room, rest.size());
    std::copy_n(reinterpret_cast<const char*>(rest.data()), count, data);
    self->sent += count;
    return count;
  }

  static int begin(Exchange* self, char*, char*, int, int) {
    ++self->reply.sendings;
    return CURL_PREREQFUNC_OK;
  }

  static int rewind(Exchange* self, curl_off_t offset, int) {
    self->sent = offset;
    return CURL_SEEKFUNC_OK;
  }

  static std::size_t take_header(char* data, std::size_t, std::size_t count, Exchange* self) {
    const std::string line(data, count);
    if (const std::size_t colon = line.find(':'); colon != line.npos) {
      self->reply.headers[boost::to_lower_copy(line.substr(0, colon))] = boost::trim_copy(line.substr(colon + 1));
    }
    return count;
  }

  static std::size_t take(char* data, std::size_t, std::size_t count, Exchange* self) {
    constexpr std::size_t kMostBodyBytes = 1 << 30;
    HttpReply& reply = self->reply;
    const std::span<std::byte> out = self->request.out;
    curl_easy_getinfo(self->handle, CURLINFO_RESPONSE_CODE, &reply.status);
    const bool is_text = out.empty() || reply.status / 100 != 2;
    if (is_text ? reply.body.size() + count > kMostBodyBytes : count > out.size() - reply.count) {
      self->verdict = fail(Code::UnfitFileSystem, "the server sends more than it was asked for.");
      return 0;
    }
    if (is_text) return reply.body.append(data, count), count;
    std::copy_n(data, count, reinterpret_cast<char*>(out.data() + reply.count));
    reply.count += count;
    return count;
  }

  static int watch(Exchange* self, curl_off_t, curl_off_t down, curl_off_t, curl_off_t up) {
    if (std::exchange(self->moved, down + up) != down + up) self->last_move = Clock::now();
    if (self->verdict && !self->grace_end) self->interruption = Interruptible::poll();
    if (self->verdict && !self->interruption) {
      const bool is_sent = self->reply.sendings != 0 && self->sent == self->request.body.size();
      const std::chrono::seconds grace(is_sent ? self->request.grace_seconds : 0);
      self->grace_end = self->grace_end.value_or(Clock::now() + grace);
      if (Clock::now() >= self->grace_end) self->verdict = self->interruption;
    }
    if (self->verdict && Clock::now() - self->last_move > std::chrono::seconds(self->request.stall_seconds)) {
      self->verdict = fail(Code::Interrupted, "nothing has moved for {} s.", self->request.stall_seconds);
    }
    return self->verdict ? 0 : 1;
  }

  const HttpRequest& request;
  CURL* handle;
  HttpReply reply;
  std::size_t sent = 0;
  curl_off_t moved = 0;
  Clock::time_point last_move = Clock::now();
  std::optional<Clock::time_point> grace_end;
  Status interruption, verdict;
};

void set_transfer(CURL* handle, Exchange& exchange) {
  constexpr long kBufferBytes = 512 << 10;
  const HttpRequest& request = exchange.request;
  const auto size = static_cast<curl_off_t>(request.body.size());
  if (request.method == "PUT") {
    curl_easy_setopt(handle, CURLOPT_UPLOAD, 1L);
    curl_easy_setopt(handle, CURLOPT_INFILESIZE_LARGE, size);
  } else if (request.method == "POST") {
    curl_easy_setopt(handle, CURLOPT_POST, 1L);
    curl_easy_setopt(handle, CURLOPT_POSTFIELDSIZE_LARGE, size);
  } else {
    curl_easy_setopt(handle, CURLOPT_CUSTOMREQUEST, request.method.c_str());
  }
  curl_easy_setopt(handle, CURLOPT_BUFFERSIZE, kBufferBytes);
  curl_easy_setopt(handle, CURLOPT_UPLOAD_BUFFERSIZE, kBufferBytes);
  curl_easy_setopt(handle, CURLOPT_PREREQFUNCTION, Exchange::begin);
  curl_easy_setopt(handle, CURLOPT_READFUNCTION, Exchange::give);
  curl_easy_setopt(handle, CURLOPT_SEEKFUNCTION, Exchange::rewind);
  curl_easy_setopt(handle, CURLOPT_HEADERFUNCTION, Exchange::take_header);
  curl_easy_setopt(handle, CURLOPT_WRITEFUNCTION, Exchange::take);
  curl_easy_setopt(handle, CURLOPT_XFERINFOFUNCTION, Exchange::watch);
  curl_easy_setopt(handle, CURLOPT_NOPROGRESS, 0L);
  for (const CURLoption data : {CURLOPT_PREREQDATA, CURLOPT_READDATA, CURLOPT_SEEKDATA, CURLOPT_HEADERDATA,
                                CURLOPT_WRITEDATA, CURLOPT_XFERINFODATA}) {
    curl_easy_setopt(handle, data, &exchange);
  }
}

// A libcurl that travels in a wheel knows only where the machine that built it kept them. Null if there are none.
const char* system_certificates() {
  for (const char* path : {"/etc/ssl/certs/ca-certificates.crt", "/etc/pki/tls/certs/ca-bundle.crt",
                           "/etc/pki/ca-trust/extracted/pem/tls-ca-bundle.pem", "/etc/ssl/ca-bundle.pem"}) {
    if (access(path, R_OK) == 0) return path;
  }
  return nullptr;
}

Failure failure_of(CURLcode code) {
  switch (code) {
    case CURLE_COULDNT_RESOLVE_PROXY:
    case CURLE_COULDNT_RESOLVE_HOST:
    case CURLE_COULDNT_CONNECT:
      return fail(Code::NotFound, "{}.", curl_easy_strerror(code));
    case CURLE_PEER_FAILED_VERIFICATION:
    case CURLE_SSL_CACERT_BADFILE:
      return fail(Code::IoError, "{}. AWS_CA_BUNDLE names a file of certificates to trust.", curl_easy_strerror(code));
    case CURLE_URL_MALFORMAT:
      return fail(Code::IoError, "{}.", curl_easy_strerror(code));
    default:
      return fail(Code::Interrupted, "{}.", curl_easy_strerror(code));
  }
}

}  // namespace

Result<HttpReply> send_http(const HttpRequest& request, const AwsSettings& settings, const AwsKeys& keys) {
  const std::shared_ptr<CURL> held = per_process<Handles>().take();
  CURL* handle = held.get();
  std::unique_ptr<curl_slist, void (*)(curl_slist*)> headers(nullptr, curl_slist_free_all);
  const auto add = [&](const std::string& line) { headers.reset(curl_slist_append(headers.release(), line.c_str())); };
  for (const std::string& line : request.headers) add(line);
  if (!keys.id.empty()) {
    add("x-amz-content-sha256: UNSIGNED-PAYLOAD");  // a checksum covers it, at a tenth of the cost
    if (!keys.token.empty()) add("x-amz-security-token: " + keys.token);
    curl_easy_setopt(handle, CURLOPT_AWS_SIGV4, ("aws:amz:" + settings.region + ":s3").c_str());
    curl_easy_setopt(handle, CURLOPT_USERNAME, keys.id.c_str());
    curl_easy_setopt(handle, CURLOPT_PASSWORD, keys.secret.c_str());
  }
  curl_easy_setopt(handle, CURLOPT_HTTPHEADER, headers.get());
  // A key's ".." must stay as it is. CURLOPT_PATH_AS_IS would do that too, but newer libcurls refuse to sign with it.
  const std::unique_ptr<CURLU, void (*)(CURLU*)> url(curl_url(), curl_url_cleanup);
  if (curl_url_set(url.get(), CURLUPART_URL, request.url.c_str(), CURLU_PATH_AS_IS | CURLU_GUESS_SCHEME) != CURLUE_OK) {
    return failure_of(CURLE_URL_MALFORMAT);
  }
  curl_easy_setopt(handle, CURLOPT_CURLU, url.get());
  curl_easy_setopt(handle, CURLOPT_HTTP_VERSION, static_cast<long>(CURL_HTTP_VERSION_1_1));
  curl_easy_setopt(handle, CURLOPT_NOSIGNAL, 1L);
  curl_easy_setopt(handle, CURLOPT_USERAGENT, "ckpt");
  if (const char* trusted = settings.ca_bundle.empty() ? system_certificates() : settings.ca_bundle.c_str()) {
    curl_easy_setopt(handle, CURLOPT_CAINFO, trusted);
  }
  Exchange exchange{request, handle};
  set_transfer(handle, exchange);
  const CURLcode code = curl_easy_perform(handle);
  curl_easy_getinfo(handle, CURLINFO_RESPONSE_CODE, &exchange.reply.status);
  if (code != CURLE_OK) CKPT_TRY(exchange.interruption);
  CKPT_TRY(exchange.verdict);
  // A server that refuses a request may hang up before it has read the body.
  if (code != CURLE_OK && exchange.reply.status != 412) return failure_of(code);
  return std::move(exchange.reply);
}

std::string http_library() {
  const curl_version_info_data* curl = curl_version_info(CURLVERSION_NOW);
  return fmt::format("libcurl {} with {}", curl->version, curl->ssl_version != nullptr ? curl->ssl_version : "no TLS");
}

std::string url_escaped(std::string_view text) {
  if (text.empty()) return "";
  return CurlText(curl_easy_escape(nullptr, text.data(), static_cast<int>(text.size())), curl_free).get();
}

std::string url_unescaped(std::string_view text) {
  if (text.empty()) return "";
  int size = 0;
  const CurlText plain(curl_easy_unescape(nullptr, text.data(), static_cast<int>(text.size()), &size), curl_free);
  return {plain.get(), static_cast<std::size_t>(size)};
}

std::optional<double> parse_http_time(const std::string& text) {
  const std::time_t time = curl_getdate(text.c_str(), nullptr);
  return time < 0 ? std::nullopt : std::optional(static_cast<double>(time));
}

}  // namespace ckpt
