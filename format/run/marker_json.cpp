#include "format/run/marker_json.h"

#include <algorithm>

namespace ckpt {

bool has(const Json& object, const char* key, Json::value_t type) {
  return object.is_object() && object.contains(key) && object[key].type() == type;
}

void add_retention(Json& object, const Retention& policy) {
  if (policy.keep == 0 && policy.best.empty()) return;
  constexpr std::ptrdiff_t kMostMeasures = 100;
  Json rules{{"keep", policy.keep}, {"keep_every", policy.keep_every}, {"keep_best", policy.keep_best}};
  rules["best"] = policy.best;
  rules["best_mode"] = policy.maximize ? "max" : "min";
  rules["measures"] =
      std::vector(policy.measures.end() - std::min(std::ssize(policy.measures), kMostMeasures), policy.measures.end());
  object["retention"] = std::move(rules);
}

Retention retention_in(const Json& marker) {
  using Type = Json::value_t;
  if (!has(marker, "retention", Type::object)) return {};
  const Json& object = marker["retention"];
  const auto is_count = [&](const char* key) { return has(object, key, Type::number_unsigned); };
  if (!is_count("keep") || !is_count("keep_every") || !is_count("keep_best") || !has(object, "best", Type::string) ||
      !has(object, "best_mode", Type::string) || !has(object, "measures", Type::array) ||
      !std::ranges::all_of(object["measures"], &Json::is_number_unsigned)) {
    return {};
  }
  Retention policy{object["keep"], object["keep_every"],         object["keep_best"],
                   object["best"], object["best_mode"] == "max", object["measures"]};
  std::ranges::sort(policy.measures);
  return policy;
}

Json marker_json(const Marker& marker) {
  Json object{{"step", marker.step},
              {"file", marker.file},
              {"bytes", marker.file_bytes},
              {"root", digest_text(marker.root)},
              {"healthy", marker.healthy}};
  if (marker.time) object["time"] = *marker.time;
  return object;
}

std::optional<Marker> marker_in(const Json& object) {
  using Type = Json::value_t;
  if (!has(object, "step", Type::number_unsigned) || !has(object, "file", Type::string) ||
      !has(object, "bytes", Type::number_unsigned) || !has(object, "root", Type::string) ||
      !has(object, "healthy", Type::boolean)) {
    return std::nullopt;
  }
  const std::optional<Digest> root = parse_digest(object["root"].get<std::string>());
  if (!root) return std::nullopt;
  Marker marker{object["step"], object["file"], object["bytes"], *root, object["healthy"], retention_in(object)};
  if (has(object, "time", Type::number_float)) marker.time = object["time"].get<double>();
  return marker;
}

}  // namespace ckpt
