#include "format/run/log_entries.h"

#include <cmath>

#include "format/base/json_value.h"
#include "format/base/value_access.h"
#include "format/run/head.h"
#include "format/run/line_log.h"

namespace ckpt {
namespace {

void visit_numbers(const Value& value, const std::string& name, const NumberVisitor& visit) {
  if (const auto* entries = value.as<Value::Map>()) {
    for (const Value::Pair& pair : *entries) visit_numbers(pair.value, dotted(name, key_text(pair.key)), visit);
  } else if (const auto* items = value.as<Value::List>()) {
    for (const Value& each : *items) visit_numbers(each, dotted(name, std::to_string(&each - items->data())), visit);
  } else if (name != "step" && (value.is_null() || value.number())) {
    visit(name, value.number().value_or(NAN));
  }
}

}  // namespace

Status for_each_entry(FileSystem& fs, const Path& path, const EntryVisitor& visit) {
  const std::unique_ptr<File> file = CKPT_TRY(open_text(fs, path));
  if (!file) return {};
  const Status read = for_each_line(*file, [&](const std::string& line, std::uint64_t) {
    const Value entry = parse_python_json(line, "a line").value_or(Value());
    if (const std::optional<std::uint64_t> step = entry["step"].count()) visit(*step, entry);
    return true;
  });
  return !read && read.error().code == Code::Truncated ? Status() : read;  // a resume has just cut it
}

void for_each_number(const Value& entry, const NumberVisitor& visit) { visit_numbers(entry, "", visit); }

}  // namespace ckpt
