// The input of `ckpt layout`.
#include <sstream>

#include "format/layout/layout.h"
#include "tests/fuzz/target.h"
#include "tools/cli/plan_json.h"

namespace ckpt::fuzz {

std::vector<std::string> seeds() {
  return {R"({"cursor":18446744073709551000,"storages":[{"name":"w","role":"trainable","dtype":"f32","shape":[3,5]}]})",
          R"({"storages":[{"name":"a","role":"state","dtype":"c128","shape":[4294967296,268435455],"init":"zeros"},)"
          R"({"name":"b","role":"trainable","dtype":"u8","shape":[9007199254740992]}]} {"storages":[]})"};
}

void try_input(std::string_view input) {
  std::istringstream in{std::string(input)};
  accepted(cli::read_plans(in, [](const Plan& plan, std::uint64_t cursor) {
    const auto layout = Layout::derive(plan, cursor);
    if (!layout) {
      accepted(Status(Failure(layout.error().explain(plan))));
      return;
    }
    for (const Field& field : layout->fields()) {
      require(field.offset % 64 == 0 && field.offset >= cursor, "fields are aligned and in order");
      require(!__builtin_add_overflow(field.offset, field.bytes, &cursor), "no field wraps");
    }
    require(cursor == layout->extent(), "the extent is the last cursor");
  }));
}

}  // namespace ckpt::fuzz
