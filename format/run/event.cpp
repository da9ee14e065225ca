#include "format/run/event.h"

#include <algorithm>
#include <chrono>
#include <cmath>

#include "format/base/json.h"

namespace ckpt {

bool Event::is_warning() const {
  const auto kinds = {"skipped", "retried", "prune_failed", "unhealthy", "rolled_back", "mirror_failed", "warning"};
  return std::ranges::count(kinds, kind) != 0;
}

bool Event::is_failure() const {
  const auto kinds = {"skipped", "prune_failed", "unhealthy", "save_failed", "mirror_failed", "failed"};
  return std::ranges::count(kinds, kind) != 0;
}

std::string Event::json() const {
  const auto to_microseconds = [](double seconds) { return std::round(seconds * 1e6) / 1e6; };
  Json line{{"event", kind}, {"step", step}, {"time", time != 0 ? Json(to_microseconds(time)) : Json()}};
  if (code) line["code"] = code_name(*code);
  if (save) {
    line["bytes"] = save->bytes;
    line["stall"] = to_microseconds(save->stall_seconds);
    line["seconds"] = to_microseconds(save->durable_seconds);
  }
  line["message"] = message;
  return json_line(line);
}

double seconds_since_1970() {
  return std::chrono::duration<double>(std::chrono::system_clock::now().time_since_epoch()).count();
}

}  // namespace ckpt
