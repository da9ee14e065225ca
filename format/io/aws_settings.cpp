#include "format/io/aws_settings.h"

#include <sys/wait.h>

#include <algorithm>
#include <boost/algorithm/string.hpp>
#include <boost/algorithm/string/trim_all.hpp>
#include <cmath>
#include <cstdio>
#include <cstring>
#include <ctime>
#include <future>
#include <map>
#include <mutex>
#include <thread>

#include "format/base/json_value.h"
#include "format/base/parallel.h"
#include "format/base/value_access.h"
#include "format/io/files.h"
#include "format/io/per_process.h"

namespace ckpt {
namespace {

constexpr std::uint64_t kMostSettingsBytes = 16 << 20;

using Section = std::map<std::string, std::string>;  // a nested setting is "s3.endpoint_url"
using Sections = std::map<std::string, Section>;

// The first that is set and not blank.
std::string variable(std::initializer_list<const char*> names) {
  for (const char* name : names) {
    const char* value = std::getenv(name);
    if (std::string text = boost::trim_copy(std::string(value != nullptr ? value : "")); !text.empty()) return text;
  }
  return "";
}

Path shared_file(const char* name, const std::string& usual) {
  const std::string given = variable({name});
  const std::string path = given.empty() ? usual : given;
  return path.starts_with("~/") ? variable({"HOME"}) + path.substr(1) : path;
}

// Only a command can mean quotes, or a # after a space.
std::string plain_value(std::string value) {
  for (const char* comment : {" #", "\t#", " ;", "\t;"}) value.resize(std::min(value.size(), value.find(comment)));
  return boost::trim_copy_if(value, boost::is_any_of(" \t\"'"));
}

Result<Sections> read_sections(const Path& path) {
  Sections sections;
  // To be rid of a file, people name /dev/null.
  if (std::error_code absent; !std::filesystem::is_regular_file(path, absent)) return sections;
  const Result<std::string> text = read_whole(posix_file_system(), path, kMostSettingsBytes);
  if (!text) return fail(Code::PermissionDenied, "AWS's settings cannot be read: {}", describe(text.error()));
  std::vector<std::string> lines;
  boost::split(lines, boost::replace_all_copy(text->substr(text->starts_with("\xef\xbb\xbf") ? 3 : 0), "\r\n", "\n"),
               boost::is_any_of("\r\n"));
  Section* section = nullptr;
  std::string parent;  // the setting without a value, under which indented ones lie
  std::size_t parent_indent = 0;
  for (const std::string& whole : lines) {
    const std::string line = boost::trim_copy(whole);
    if (line.empty() || line.starts_with('#') || line.starts_with(';')) continue;
    const std::size_t indent = whole.find_first_not_of(" \t");
    const std::size_t end = line.find_first_of(line.starts_with('[') ? "]" : "=:");
    if (end == line.npos || (section == nullptr && !line.starts_with('['))) {
      return fail(Code::PermissionDenied,
                  "line {} of {} is neither a [section] nor a name = value within one, in UTF-8.",
                  &whole - lines.data() + 1, path.native());
    }
    if (indent <= parent_indent || line.starts_with('[')) parent.clear();
    if (line.starts_with('[')) {
      section = &sections[boost::trim_all_copy(boost::erase_all_copy(line.substr(1, end - 1), "\""))];
      continue;
    }
    const std::string name = boost::to_lower_copy(boost::trim_copy(line.substr(0, end)));
    const std::string value = boost::trim_copy(line.substr(end + 1));
    (*section)[parent + name] = name == "credential_process" ? value : plain_value(value);
    if (value.empty() && parent.empty()) std::tie(parent, parent_indent) = std::pair(name + ".", indent);
  }
  return sections;
}

struct Profile {
  Section settings, services;
  bool is_there = false;
  bool keys_come_first = false;  // before a command, as they do from the file of credentials
};

Result<Profile> read_profile(const std::string& name, const Path& config_file, const Path& credentials_file) {
  Sections config = CKPT_TRY(read_sections(config_file));
  Sections credentials = CKPT_TRY(read_sections(credentials_file));
  const std::string title = name == "default" && config.contains(name) ? name : "profile " + name;
  Profile profile{.is_there = config.contains(title) || credentials.contains(name)};
  profile.settings = credentials[name];
  profile.keys_come_first = profile.settings.contains("aws_access_key_id");
  if (profile.keys_come_first) config[title].erase("aws_session_token");
  profile.settings.merge(config[title]);
  profile.services = config["services " + profile.settings["services"]];
  return profile;
}

// They go into headers.
Result<AwsKeys> checked(AwsKeys keys) {
  if (keys.id.empty() != keys.secret.empty()) {
    return fail(Code::PermissionDenied, "{} must give both the ID of an access key and its secret.", keys.origin);
  }
  if (!boost::all(keys.id + keys.secret + keys.token, boost::is_from_range(' ', '~'))) {
    return fail(Code::PermissionDenied, "a key from {} has a line break, or a character that is not ASCII.",
                keys.origin);
  }
  return keys;
}

struct ExpiringKeys {
  AwsKeys keys;
  double renew_at = 0, expires_at = 0;
};

// What it says on standard error is for the user, and passes through.
Result<ExpiringKeys> run_credential_process(const std::string& command, const std::string& origin, double now) {
  constexpr double kEarlySeconds = 15 * 60;
  std::FILE* pipe = popen(command.c_str(), "re");
  if (pipe == nullptr) return fail(Code::PermissionDenied, "{} could not be started.", origin);
  std::string output(1 << 20, '\0');
  output.resize(std::fread(output.data(), 1, output.size(), pipe));
  if (const int status = pclose(pipe); status > 0) {
    return fail(Code::PermissionDenied, "{} has failed with the exit code {}.", origin,
                WIFEXITED(status) ? WEXITSTATUS(status) : 128 + WTERMSIG(status));
  }
  const Value answer = parse_json(output, "").value_or(Value());
  const auto field = [&](const char* name) { return std::string(text_of(answer[name]).value_or("")); };
  const std::optional<double> end = field("Expiration").empty() ? HUGE_VAL : parse_iso_time(field("Expiration"));
  if (answer["Version"].count() != 1U || field("AccessKeyId").empty() || !end) {
    return fail(Code::PermissionDenied,
                "{} must print JSON with Version 1, AccessKeyId and SecretAccessKey, and any Expiration in ISO 8601.",
                origin);
  }
  AwsKeys keys = CKPT_TRY(checked({field("AccessKeyId"), field("SecretAccessKey"), field("SessionToken"), origin}));
  return ExpiringKeys{std::move(keys), std::max(*end - kEarlySeconds, now + std::max((*end - now) / 2, 1.0)), *end};
}

Result<AwsKeys> keys_of_process(const std::string& command, const std::string& origin, bool expired) {
  constexpr double kSecondsToRetry = 10;
  constexpr std::chrono::minutes kPatience(2);
  struct Known {
    std::mutex mutex;
    std::map<std::string, ExpiringKeys> by_command;
    std::map<std::string, std::shared_future<Result<ExpiringKeys>>> running;
  };
  auto& all = per_process<Known>();
  std::unique_lock lock(all.mutex);
  ExpiringKeys& known = all.by_command[origin + command];
  const auto now = static_cast<double>(std::time(nullptr));
  if (now < known.renew_at && !expired) return known.keys;
  // On a thread that nobody joins, so that a command which hangs can be left behind.
  auto& running = all.running[origin + command];
  if (!running.valid()) {
    std::packaged_task<Result<ExpiringKeys>()> task([=] { return run_credential_process(command, origin, now); });
    running = task.get_future();
    std::thread(std::move(task)).detach();
  }
  const auto answer = running;
  lock.unlock();
  const auto end = std::chrono::steady_clock::now() + kPatience;
  bool has_answered = false;
  CKPT_TRY(Interruptible::wait([&](std::chrono::milliseconds patience) {
    has_answered = answer.wait_for(patience) == std::future_status::ready;
    return has_answered || std::chrono::steady_clock::now() > end;
  }));
  const Result<ExpiringKeys> fresh =
      has_answered ? answer.get()
                   : fail(Code::PermissionDenied, "{} has not ended within {} minutes.", origin, kPatience.count());
  lock.lock();
  running = {};
  if (fresh) return (known = *fresh).keys;
  if (now < known.expires_at && !expired) {
    known.renew_at = std::min(now + kSecondsToRetry, known.expires_at);
    return known.keys;
  }
  // One that has worked before may work again.
  return Failure(Error{known.keys.id.empty() ? fresh.error().code : Code::Interrupted, fresh.error().message});
}

Status check_settings(const AwsSettings& settings) {
  const std::string& url = settings.endpoint;
  if (!url.empty() &&
      (!(url.starts_with("http://") || url.starts_with("https://")) || url.find_first_of("@?# ") != url.npos)) {
    return fail(Code::UnfitFileSystem,
                "the endpoint must have the form https://HOST or http://HOST:PORT, with no user. "
                "See AWS_ENDPOINT_URL, or endpoint_url in the profile.");
  }
  if (!boost::all(settings.region, boost::is_alnum(std::locale::classic()) || boost::is_any_of("-_"))) {
    return fail(Code::WrongRegion, "\"{}\" is not the name of a region. See AWS_REGION.", settings.region);
  }
  return {};
}

Result<std::optional<unsigned>> positive_setting(const char* name, const std::string& text) {
  if (text.empty()) return std::nullopt;
  if (const std::uint64_t count = parse_count(text).value_or(0); count > 0 && count < 1 << 20) return count;
  return fail(Code::UnfitFileSystem, "{} must be a whole number from 1 on, unlike \"{}\".", name, text);
}

}  // namespace

Result<AwsSettings> AwsSettings::from_environment() {
  AwsSettings made;
  const std::string named = variable({"AWS_PROFILE", "AWS_DEFAULT_PROFILE"});
  made.profile_ = named.empty() ? "default" : named;
  made.config_file_ = shared_file("AWS_CONFIG_FILE", "~/.aws/config");
  made.credentials_file_ = shared_file("AWS_SHARED_CREDENTIALS_FILE", "~/.aws/credentials");
  made.of_variables_ = CKPT_TRY(checked({variable({"AWS_ACCESS_KEY_ID"}), variable({"AWS_SECRET_ACCESS_KEY"}),
                                         variable({"AWS_SESSION_TOKEN"}), "the environment"}));
  Profile profile = CKPT_TRY(read_profile(made.profile_, made.config_file_, made.credentials_file_));
  if (!profile.is_there && made.profile_ != "default") {
    return fail(Code::PermissionDenied, "neither {} nor {} has the profile \"{}\".", made.config_file_.native(),
                made.credentials_file_.native(), named);
  }
  Section& settings = profile.settings;
  made.had_keys_ = settings.contains("credential_process") ||
                   (!settings["aws_access_key_id"].empty() && !settings["aws_secret_access_key"].empty());
  const auto first = [](std::initializer_list<std::string> texts) {
    const auto* found = std::ranges::find_if_not(texts, [](const std::string& text) { return text.empty(); });
    return found != texts.end() ? *found : "";
  };
  made.endpoint = boost::trim_right_copy_if(
      first({variable({"AWS_ENDPOINT_URL_S3", "AWS_ENDPOINT_URL"}), profile.services["s3.endpoint_url"],
             settings["endpoint_url"], settings["s3.endpoint_url"]}),
      boost::is_any_of("/"));
  made.region = first({variable({"AWS_REGION", "AWS_DEFAULT_REGION"}), settings["region"], "us-east-1"});
  made.ca_bundle = first({variable({"AWS_CA_BUNDLE"}), settings["ca_bundle"]});
  made.addressing = settings["s3.addressing_style"];
  made.attempts =
      CKPT_TRY(positive_setting("AWS_MAX_ATTEMPTS", first({variable({"AWS_MAX_ATTEMPTS"}), settings["max_attempts"]})));
  made.stall_seconds =
      CKPT_TRY(positive_setting("CKPT_S3_TIMEOUT", variable({"CKPT_S3_TIMEOUT"}))).value_or(made.stall_seconds);
  return check_settings(made).map([&] { return std::move(made); });
}

Result<AwsKeys> AwsSettings::keys(bool expired) const {
  if (!of_variables_.id.empty()) return of_variables_;
  const std::string origin = say("the profile \"{}\"", profile_);
  Result<Profile> profile = read_profile(profile_, config_file_, credentials_file_);
  if (profile) {
    Section& settings = profile->settings;
    for (const char* way : {"role_arn", "sso_session", "sso_start_url"}) {
      if (!settings.contains(way)) continue;
      return fail(Code::PermissionDenied,
                  "{} has {}, which needs AWS's own program. Use another profile with the line: credential_process = "
                  "aws configure export-credentials --profile {}",
                  origin, way, profile_);
    }
    if (settings.contains("credential_process") && !profile->keys_come_first) {
      return keys_of_process(settings["credential_process"], "the credential_process of " + origin, expired);
    }
    Result<AwsKeys> keys = checked(
        {settings["aws_access_key_id"], settings["aws_secret_access_key"], settings["aws_session_token"], origin});
    if (!had_keys_ || (keys && !keys->id.empty())) return keys;
    profile = keys ? fail(Code::PermissionDenied, "{} no longer has keys.", origin) : Failure(keys.error());
  }
  return Failure(Error{Code::Interrupted, profile.error().message});  // a program may be writing new ones
}

std::optional<double> parse_iso_time(const std::string& text) {
  std::tm parts{};
  const char* rest = strptime(text.c_str(), "%Y-%m-%dT%H:%M:%S", &parts);
  if (rest == nullptr) return std::nullopt;
  if (*rest == '.') rest += 1 + std::strspn(rest + 1, "0123456789");
  std::tm zone{};
  if (*rest != '\0' && strptime(rest, "%z", &zone) == nullptr) return std::nullopt;
  return static_cast<double>(timegm(&parts) - zone.tm_gmtoff);
}

}  // namespace ckpt
