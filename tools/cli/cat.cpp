#include <unistd.h>

#include "tools/cli/command.h"
#include "tools/cli/output.h"

namespace ckpt::cli {
namespace {

class CatCommand final : public Command {
 public:
  [[nodiscard]] Help help() const override {
    return {"cat", "Write a field's verified bytes: row-major, little-endian, moments as f32",
            "  ckpt cat run wte.weight > wte.f32\n"
            "  ckpt cat model.ckpt ln_f.bias --field second-moment | od -f"};
  }

  std::vector<Argument> arguments() override {
    return {positional("PATH", path_, "A checkpoint or a run folder"),
            positional("NAME", name_, "A storage's name or alias"),
            option("--field", "FIELD", field_, "first-moment or second-moment; by default the storage's own data")};
  }

  Result<int> run() override {
    const FieldKind kind = CKPT_TRY(field_kind());
    const std::unique_ptr<Source> source = CKPT_TRY(open_source(any_file_system(), path_, open_options()));
    const std::size_t field = CKPT_TRY(at(source->path(), source->catalog().find_field(name_, kind)));
    if (isatty(STDOUT_FILENO) != 0) {
      return fail(Code::BadUsage,
                  "raw bytes would garble the terminal. Send them to a file or a pipe, as in `| od -f`.");
    }
    CKPT_TRY(source->check_index());
    if (kind != FieldKind::data || source->catalog().storage_of(field).slot) remark_on_pairing(*source);
    const Catalog& catalog = source->catalog();
    CKPT_TRY(for_each_piece(catalog, catalog.first_piece(field), catalog.first_piece(field + 1), {.threads = 1},
                            [&](const Piece& piece, auto bytes) {
                              return source->read(piece, bytes).and_then([&] { return print_bytes(bytes); });
                            }));
    return 0;
  }

 private:
  [[nodiscard]] Result<FieldKind> field_kind() const {
    for (const FieldKind kind : kFieldKinds) {
      if (field_ == field_kind_name(kind)) return kind;
    }
    return fail(Code::BadUsage, "--field is first-moment, second-moment or data, not \"{}\".", field_);
  }

  std::string path_;
  std::string name_;
  std::string field_ = "data";
};

}  // namespace

std::unique_ptr<Command> cat_command() { return std::make_unique<CatCommand>(); }

}  // namespace ckpt::cli
