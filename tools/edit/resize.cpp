#include "tools/edit/resize.h"

#include <algorithm>

#include "format/foreign/core/json_value.h"
#include "format/foreign/core/values.h"
#include "format/io/files.h"
#include "tools/edit/values.h"

namespace ckpt::edit {
namespace {

constexpr std::uint64_t kMaxConfigBytes = 16 << 20;

Status resize_part(Part& part, std::uint64_t rows) {
  Storage& storage = part.storage;
  const auto apply = [&](FieldKind kind, DType dtype, NewRows fill) {
    return resized(part.recipe(kind), dtype, storage.shape, rows, fill).map([&](Recipe made) {
      part.recipe(kind) = std::move(made);
    });
  };
  const bool is_momentum = storage.slot && (storage.slot->name == "exp_avg" || storage.slot->name == "momentum_buffer");
  CKPT_TRY(apply(FieldKind::data, storage.dtype, is_momentum ? NewRows::zero : NewRows::mean));
  CKPT_TRY(apply(FieldKind::first_moment, DType::f32, NewRows::zero));
  CKPT_TRY(apply(FieldKind::second_moment, DType::f32, NewRows::mean));
  storage.shape.front() = rows;
  return {};
}

// The keys under which a model's description gives the number of an embedding's rows.
std::vector<std::string_view> size_keys(const std::vector<std::string>& names) {
  const auto named = [&](std::initializer_list<std::string_view> words) {
    return std::ranges::any_of(names, [&](const std::string& name) {
      return std::ranges::any_of(words, [&](std::string_view word) { return name.find(word) != std::string::npos; });
    });
  };
  if (named({"wte", "embed_tokens", "word_embeddings", "lm_head"})) return {"vocab", "vocab_size"};
  if (named({"wpe", "position_embeddings"}))
    return {"context", "n_positions", "max_position_embeddings", "max_seq_len", "block_size"};
  return {};
}

bool update_sizes(Value& tree, const std::vector<std::string_view>& keys, std::uint64_t before, std::uint64_t after) {
  auto* map = tree.as<Value::Map>();
  bool changed = false;
  if (map == nullptr) return changed;
  for (Value::Pair& pair : *map) {
    const bool is_size =
        pair.value.count() == before && std::ranges::count(keys, foreign::text_of(pair.key).value_or("")) != 0;
    if (is_size) pair.value = after;
    changed = update_sizes(pair.value, keys, before, after) || is_size || changed;
  }
  return changed;
}

// The trainer's metadata, or the config.json that came along, must describe the model that is now there.
Status update_descriptions(Draft& draft, const std::vector<std::string_view>& keys, std::uint64_t before,
                           std::uint64_t after) {
  update_sizes(draft.manifest.metadata, keys, before, after);
  for (Part& part : draft.parts) {
    if (!part.storage.attachment || part.storage.name != "config.json" || part.storage.shape[0] > kMaxConfigBytes)
      continue;
    std::string text(part.storage.shape[0], '\0');
    CKPT_TRY(part.recipe(FieldKind::data)(0, writable_bytes_of(text)));
    Value config = CKPT_TRY(foreign::parse_json(text, "config.json"));
    if (!update_sizes(config, keys, before, after)) continue;
    text = foreign::indented_json(config);
    part.storage.shape = {text.size()};
    part.recipe(FieldKind::data) = [text](std::uint64_t start, std::span<std::byte> out) {
      std::ranges::copy(bytes_of(text).subspan(start, out.size()), out.begin());
      return Status();
    };
  }
  return {};
}

}  // namespace

Touched resize(Draft& draft, const std::string& argument) {
  const std::size_t equals = argument.rfind('=');
  const std::optional<std::uint64_t> rows =
      equals == std::string::npos ? std::nullopt : parse_count(argument.substr(equals + 1));
  if (!rows) return fail(Code::BadUsage, "it needs NAME=ROWS, such as wte.weight=50304.");
  const std::string name = argument.substr(0, equals);
  const auto weight = std::ranges::find_if(
      draft.parts, [&](const Part& part) { return std::ranges::count(names_of(part.storage), name) != 0; });
  if (weight == draft.parts.end())
    return fail(Code::BadUsage, "no storage is named {}. `ckpt inspect` lists the names.", name);
  const Storage before = weight->storage;
  if (before.shape.empty() || before.attachment) return fail(Code::BadUsage, "{} has no rows.", name);

  if (!draft.manifest.metadata["padded_vocab_size"].is_null() && name == "wte") {
    return fail(Code::Unsupported, "llm.c pads wte with rows that are no tokens. Use `ckpt convert --to hf` first.");
  }
  const std::vector<std::string> names = names_of(before);
  std::vector<std::string> changed;
  for (Part& part : draft.parts) {
    const Storage& storage = part.storage;
    const bool is_slot = storage.slot && std::ranges::count(names, storage.slot->owner) != 0 && !storage.shape.empty();
    if (is_slot && storage.shape != before.shape) {
      return fail(Code::Unsupported, "its slot {} has another shape, {}. Use --freeze first.", storage.name,
                  shape_text(storage.shape));
    }
    if (!is_slot && storage.name != before.name) continue;
    CKPT_TRY(resize_part(part, *rows));
    changed.push_back(storage.name);
  }
  CKPT_TRY(update_descriptions(draft, size_keys(names), before.shape.front(), *rows));
  return changed;
}

}  // namespace ckpt::edit
