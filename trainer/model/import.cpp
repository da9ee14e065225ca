#include "trainer/model/import.h"

#include <array>

#include "format/layout/checked.h"
#include "format/layout/floats.h"

namespace ckpt {
namespace {

using SizeKeys = std::array<const char*, 5>;
constexpr std::array kSizes{&ModelConfig::layers, &ModelConfig::heads, &ModelConfig::channels, &ModelConfig::context,
                            &ModelConfig::vocab};
constexpr SizeKeys kOwnKeys{"layers", "heads", "channels", "context", "vocab"};
constexpr SizeKeys kLlmcKeys{"num_layers", "num_heads", "channels", "max_seq_len", "vocab_size"};

std::optional<ModelConfig> config_in(const Value& map, const SizeKeys& keys) {
  ModelConfig config;
  for (std::size_t index = 0; index < keys.size(); ++index) {
    const std::optional<std::uint64_t> size = map[keys.at(index)].count();
    if (!size) return std::nullopt;
    config.*kSizes.at(index) = *size;
  }
  return config;
}

// A tensor of the source, the shape that it must have, and which of its slices is wanted.
struct Address {
  std::string name;
  Shape shape;
  std::uint64_t slice = 0;
};

Address llmc_address(const Storage& ours, const ModelConfig& config, std::uint64_t padded_vocab) {
  constexpr auto kStems = std::to_array<std::pair<std::string_view, std::string_view>>({{"ln_1", "ln1"},
                                                                                        {"c_attn", "qkv"},
                                                                                        {"attn.c_proj", "attproj"},
                                                                                        {"ln_2", "ln2"},
                                                                                        {"c_fc", "fc"},
                                                                                        {"mlp.c_proj", "fcproj"},
                                                                                        {"ln_f", "lnf"}});
  if (ours.name == "wte.weight") return {"wte", {std::max(padded_vocab, config.vocab), config.channels}};
  Address address{"wpe", ours.shape};
  for (const auto& [module, stem] : kStems) {
    if (ours.name.find(module) != std::string::npos)
      address.name = std::string(stem) + ours.name[ours.name.rfind('.') + 1];
  }
  if (ours.name.starts_with("h.")) {
    address.shape.insert(address.shape.begin(), config.layers);
    address.slice = std::stoull(ours.name.substr(2));
  }
  return address;
}

Result<Origin> locate(const Catalog& catalog, const Storage& ours, const Address& address) {
  const std::optional<std::size_t> index = catalog.find(address.name);
  if (!index) return about(address.name, fail(Code::PlanMismatch, "the model lacks {}.", address.name));
  const Storage& theirs = catalog.plan()[*index];
  if (theirs.shape != address.shape || !converts_to_f32(theirs.dtype)) {
    return about(address.name,
                 fail(Code::PlanMismatch, "{} is {} {}, but this model needs floats of shape {}.", address.name,
                      dtype_name(theirs.dtype), shape_text(theirs.shape), shape_text(address.shape)));
  }
  return Origin{*index, address.slice * Size::product(ours.shape).saturated()};
}

Status convert_field(const Source& source, std::size_t field, std::uint64_t first_element, std::span<float> out) {
  const DType dtype = source.catalog().field(field).dtype;
  const std::uint64_t width = dtype_width(dtype);
  return stream_field(source, field, first_element * width, out.size() * width, [&](std::span<const std::byte> part) {
    to_f32(dtype, part, out.first(part.size() / width));
    out = out.subspan(part.size() / width);
    return Status();
  });
}

}  // namespace

Value config_value(const ModelConfig& config) {
  Value::Map map{{"arch", "gpt2"}};
  for (std::size_t index = 0; index < kSizes.size(); ++index)
    map.push_back({kOwnKeys.at(index), config.*kSizes.at(index)});
  return map;
}

Result<Import> find_gpt2(const Source& source) {
  const Catalog& catalog = source.catalog();
  const Value& metadata = catalog.manifest().metadata;
  const bool own = metadata["model"]["arch"] == "gpt2";
  const std::optional<ModelConfig> config =
      own ? config_in(metadata["model"], kOwnKeys) : config_in(metadata, kLlmcKeys);
  if (!config) {
    return at(source.path(), fail(Code::Unsupported, "this is neither a model of `ckpt train` nor one of llm.c."));
  }
  if (const Status valid = check_config(*config); !valid) {
    return at(source.path(), fail(Code::MalformedFile, "the model's sizes are impossible: {}", valid.error().message));
  }
  Import import{*config, gpt2_plan(*config)};
  for (Storage& ours : import.plan) {
    const Address address = own ? Address{ours.name, ours.shape}
                                : llmc_address(ours, *config, metadata["padded_vocab_size"].count().value_or(0));
    import.origins.push_back(CKPT_TRY(at(source.path(), locate(catalog, ours, address))));
    const Storage& theirs = catalog.plan()[import.origins.back().storage];
    ours.role = theirs.role == Role::trainable ? Role::trainable : Role::frozen;
    ours.step = theirs.step;
    ours.init = theirs.init;
  }
  return import;
}

Status load_gpt2(const Source& source, const Import& import, Take take, const State& state, const Work& work) {
  struct Conversion {
    std::size_t field;
    std::uint64_t first_element;
    std::span<float> out;
  };
  const Layout& layout = source.catalog().layout();
  FieldSpans whole(layout.fields().size());
  std::vector<Conversion> conversions;
  for (std::size_t index = 0; index < import.origins.size(); ++index) {
    for (const FieldKind kind : {FieldKind::data, FieldKind::first_moment, FieldKind::second_moment}) {
      const std::optional<std::size_t> field = layout.find(import.origins[index].storage, kind);
      const std::span<float> out = state.floats(index, kind);
      if (!field || out.empty() || (take == Take::weights && kind != FieldKind::data)) continue;
      const Field& theirs = layout.fields()[*field];
      if (theirs.dtype == DType::f32 && theirs.elements == out.size() && whole[*field].empty()) {
        whole[*field] = std::as_writable_bytes(out);
      } else {
        conversions.push_back({*field, import.origins[index].first_element, out});
      }
    }
  }
  CKPT_TRY(read_fields(source, whole, work));
  return parallel_for(conversions.size(), work, [&](std::uint64_t index, unsigned) {
    return convert_field(source, conversions[index].field, conversions[index].first_element, conversions[index].out);
  });
}

}  // namespace ckpt
