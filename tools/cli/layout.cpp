#include "format/layout/layout.h"

#include <fstream>
#include <iostream>
#include <sstream>

#include "format/base/json.h"
#include "format/io/files.h"
#include "tools/cli/command.h"
#include "tools/cli/output.h"
#include "tools/cli/plan_json.h"

namespace ckpt::cli {
namespace {

Json accepted_json(const Plan& plan, const Layout& layout) {
  Json storages = Json::array();
  Json fields = Json::array();
  for (const Field& field : layout.fields()) {
    Json entry = field.kind == FieldKind::data ? Json::object() : Json{{"kind", field_kind_name(field.kind)}};
    entry["name"] = plan[field.storage].name;
    entry["offset"] = field.offset;
    entry["bytes"] = field.bytes;
    entry["elements"] = field.elements;
    (field.kind == FieldKind::data ? storages : fields).push_back(std::move(entry));
  }
  return {{"accepted", true},
          {"storages", std::move(storages)},
          {"fields", std::move(fields)},
          {"count", layout.moment_fields().size()},
          {"extent", layout.extent()}};
}

Json rejected_json(const Plan& plan, const Rejection& rejection) {
  return {{"accepted", false},
          {"stage", stage_name(rejection.stage)},
          {"code", code_name(rejection.code)},
          {"name", plan[rejection.storage].name},
          {"ordinal", rejection.ordinal},
          {"count", 0}};
}

void print_layout(const Plan& plan, const Layout& layout) {
  print(say("Accepted: {} storages and {} moment fields, with an extent of {} bytes.", with_commas(plan.size()),
            with_commas(layout.moment_fields().size()), with_commas(layout.extent())));
  Rows rows{{"name", "field", "offset", "bytes", "elements"}};
  for (const Field& field : layout.fields()) {
    rows.push_back({printable(plan[field.storage].name), std::string(field_kind_name(field.kind)),
                    with_commas(field.offset), with_commas(field.bytes), with_commas(field.elements)});
  }
  if (!plan.empty()) print_table(rows, "llrrr");
}

class LayoutCommand final : public Command {
 public:
  [[nodiscard]] Help help() const override {
    return {"layout", "Derive where a plan's parameters and moments live",
            R"(  echo '{"storages":[{"name":"w","role":"trainable","dtype":"f32","shape":[3,5]}]}' | ckpt layout -
  ckpt layout plans.jsonl --json)"};
  }

  std::vector<Argument> arguments() override {
    return {positional("PLAN", path_, "A file with one plan, or JSON Lines of plans; - is standard input"),
            flag("--json", json_, "Print a line of JSON for each plan")};
  }

  Result<int> run() override {
    std::ifstream file;
    std::istringstream object(is_url(path_) ? CKPT_TRY(read_whole(any_file_system(), path_, 1 << 30)) : "");
    if (path_ != "-" && !is_url(path_)) {
      file.open(path_, std::ios::binary);
      // The file-system interface has the typed reason. A stream is used because the plan may come through a pipe.
      if (!file || any_file_system().entry(path_) == Entry::folder) {
        CKPT_TRY(any_file_system().open(path_, Access::read));
      }
    }
    std::ios::sync_with_stdio(false);
    std::istream& input = path_ == "-" ? std::cin : is_url(path_) ? static_cast<std::istream&>(object) : file;
    int exit_code = 0;
    CKPT_TRY(at(path_, read_plans(input, [&](const Plan& plan, std::uint64_t cursor) {
                  const auto layout = Layout::derive(plan, cursor);
                  if (json_) {
                    print(json_line(layout ? accepted_json(plan, *layout) : rejected_json(plan, layout.error())));
                  } else if (layout) {
                    print_layout(plan, *layout);
                  } else {
                    print("Rejected: " + describe(layout.error().explain(plan)));
                  }
                  if (!layout) exit_code = static_cast<int>(Fault::rejected);
                })));
    return exit_code;
  }

 private:
  std::string path_;
  bool json_ = false;
};

}  // namespace

std::unique_ptr<Command> layout_command() { return std::make_unique<LayoutCommand>(); }

}  // namespace ckpt::cli
