// The JSON that a marker and a head have in common.
#pragma once

#include "format/base/json.h"
#include "format/run/listing.h"

namespace ckpt {

[[nodiscard]] bool has(const Json& object, const char* key, Json::value_t type);

// Without its retention.
[[nodiscard]] Json marker_json(const Marker& marker);
[[nodiscard]] std::optional<Marker> marker_in(const Json& object);

// Adds the key "retention", unless the policy keeps all and has no score.
void add_retention(Json& object, const Retention& policy);
// What is not understood keeps all.
[[nodiscard]] Retention retention_in(const Json& marker);

}  // namespace ckpt
