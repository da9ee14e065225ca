#include <fmt/ranges.h>

#include <algorithm>
#include <array>
#include <map>

#include "format/foreign/common/contents.h"
#include "format/optimizer/hyperparameters.h"
#include "format/view/blocks.h"
#include "tools/cli/command.h"
#include "tools/cli/output.h"
#include "verify/evidence.h"
#include "verify/summary.h"

namespace ckpt::cli {
namespace {

void print_totals(const Source& source) {
  const Catalog& catalog = source.catalog();
  const Manifest& manifest = catalog.manifest();
  print(say("{}: {}{}, {}", source.path(), source.format(), manifest.step ? say(", step {}", *manifest.step) : "",
            human_bytes(catalog.layout().extent())));
  struct Total {
    std::uint64_t fields = 0, elements = 0, bytes = 0;
  };
  std::array<Total, 4> totals;  // by role, then the moments
  for (const Field& field : catalog.layout().fields()) {
    Total& total =
        totals.at(field.kind == FieldKind::data ? static_cast<std::size_t>(manifest.plan[field.storage].role) : 3);
    ++total.fields;
    total.elements += field.elements;
    total.bytes += field.bytes;
  }
  Rows rows;
  for (std::size_t index = 0; index < totals.size(); ++index) {
    const Total& total = totals.at(index);
    if (total.fields == 0) continue;
    rows.push_back({say("  {}", index == 3 ? "moments" : role_name(static_cast<Role>(index))),
                    with_commas(total.fields) + (total.fields == 1 ? " tensor " : " tensors"),
                    with_commas(total.elements) + " values", human_bytes(total.bytes)});
  }
  if (!manifest.omitted.empty()) rows.push_back({"  omitted", with_commas(manifest.omitted.size()) + " tensors"});
  print_table(rows, "lrrr");
}

void print_optimizers(const Manifest& manifest) {
  std::size_t number = 0;
  for (const Optimizer& optimizer : manifest.optimizers) {
    print(say("\n{}: {}", optimizer.name.empty() ? "optimizer" : optimizer.name,
              optimizer.class_name.empty() ? "class unknown" : optimizer.class_name));
    for (const Group& group : optimizer.groups) {
      std::string line = say("  group {}: {} members", number++, with_commas(group.members.size()));
      for (const Value::Pair& option : options_of(group)) {
        const auto* key = option.key.as<std::string>();
        if (option.value.is_null() || option.value == Value(false)) continue;
        line += say(", {} {}", key != nullptr ? *key : brief(option.key), brief(option.value));
      }
      print(line);
    }
  }
}

void print_pairing(const Source& source) {
  if (const Status paired = check_paired(source); !paired) return print("\nNote: " + paired.error().message);
  if (const std::string note = inference_note(source); !note.empty()) print("\nNote: " + note);
}

std::string notes_on(const Storage& storage) {
  std::vector<std::string> notes;
  for (const std::string& alias : storage.aliases) notes.push_back(say("also {}", alias));
  if (storage.slot) notes.push_back(say("slot {}", storage.slot->name));
  if (storage.attachment) notes.emplace_back("attachment");
  if (storage.moment_dtype) notes.push_back(say("moments were {}", dtype_name(*storage.moment_dtype)));
  if (!storage.block_type.empty())
    notes.push_back(say("{} blocks of {}", storage.block_type, shape_text(value_shape(storage))));
  return fmt::format("{}", fmt::join(notes, ", "));
}

// "0-3,5,8-9"
std::string ranges_text(std::vector<std::uint64_t> numbers) {
  std::ranges::sort(numbers);
  std::string text;
  for (std::size_t first = 0, last = 0; first < numbers.size(); first = ++last) {
    while (last + 1 < numbers.size() && numbers[last + 1] == numbers[last] + 1) ++last;
    text += (first == 0 ? "" : ",") + std::to_string(numbers[first]);
    if (last > first) text += "-" + std::to_string(numbers[last]);
  }
  return text;
}

// Layers that are otherwise alike share the row of the first: h.0.ln_1.bias to h.11.ln_1.bias are h.{0-11}.ln_1.bias.
void print_storages(const Catalog& catalog, bool all) {
  const std::vector<std::optional<std::size_t>> groups = groups_by_storage(catalog);
  const auto or_dash = [](const auto& number) { return number ? std::to_string(*number) : "-"; };
  struct Fold {
    std::size_t row;
    std::vector<std::uint64_t> layers;
  };
  std::map<std::tuple<std::string_view, std::string_view, Rows::value_type>, Fold> folds;
  Rows rows{{"name", "count", "role", "dtype", "shape", "size", "step", "group"}};
  const auto add = [&](const std::string& name, std::vector<std::string> cells) {
    if (const auto [before, layer, after] = split_at_number(name); layer && !all) {
      const auto [fold, is_new] = folds.try_emplace({before, after, cells}, Fold{rows.size()});
      fold->second.layers.push_back(*layer);
      if (!is_new) return;
    }
    cells.insert(cells.begin(), {printable(name), "1"});
    rows.push_back(std::move(cells));
  };
  for (std::size_t index = 0; index < catalog.plan().size(); ++index) {
    const Storage& storage = catalog.plan()[index];
    add(storage.name,
        {std::string(role_name(storage.role)), std::string(dtype_name(storage.dtype)), shape_text(storage.shape),
         human_bytes(catalog.field(index).bytes), or_dash(storage.step), or_dash(groups[index]), notes_on(storage)});
  }
  for (const Omitted& weight : catalog.manifest().omitted) {
    add(weight.name, {"omitted", std::string(dtype_name(weight.dtype)), shape_text(weight.shape)});
  }
  for (const auto& [likeness, fold] : folds) {
    if (fold.layers.size() == 1) continue;
    rows[fold.row][0] = say("{}{{{}}}{}", std::get<0>(likeness), ranges_text(fold.layers), std::get<1>(likeness));
    rows[fold.row][1] = with_commas(fold.layers.size());
  }
  print("");
  print_table(rows, "lrlllrrrl");
}

void print_metadata(const Value& metadata) {
  constexpr std::size_t kMostShown = 40;
  if (metadata.is_null()) return;
  print("\nmetadata");
  const auto* map = metadata.as<Value::Map>();
  if (map == nullptr) return print("  " + brief(metadata));
  for (std::size_t index = 0; index < std::min(map->size(), kMostShown); ++index) {
    const Value::Pair& pair = (*map)[index];
    const auto* key = pair.key.as<std::string>();
    print(say("  {}: {}", key != nullptr ? *key : brief(pair.key), brief(pair.value)));
  }
  if (map->size() > kMostShown) print(say("  ... and {} more; --json has all.", map->size() - kMostShown));
}

class InspectCommand final : public Command {
 public:
  [[nodiscard]] Help help() const override {
    return {"inspect", "Show what is inside a checkpoint, from its manifest alone",
            "  ckpt inspect run\n"
            "  ckpt inspect model.ckpt --json | jq '.storages[].name'"};
  }

  std::vector<Argument> arguments() override {
    return {positional("PATH", path_, "A checkpoint or a run folder"),
            flag("--json", json_, "Print everything as JSON"), flag("--all", all_, "Give every layer its own rows")};
  }

  Result<int> run() override {
    const std::unique_ptr<Source> source = CKPT_TRY(open_source(any_file_system(), path_, open_options()));
    if (json_) {
      print(summary_json(*source));
      return 0;
    }
    print_totals(*source);
    print_optimizers(source->catalog().manifest());
    print_pairing(*source);
    print_storages(source->catalog(), all_);
    print_metadata(foreign::contents_of(source->catalog()).notes);
    return 0;
  }

 private:
  std::string path_;
  bool json_ = false;
  bool all_ = false;
};

}  // namespace

std::unique_ptr<Command> inspect_command() { return std::make_unique<InspectCommand>(); }

}  // namespace ckpt::cli
