#include "format/foreign/llmc/files.h"

#include "format/layout/checked.h"

namespace ckpt::foreign {

std::optional<LlmcSizes> LlmcSizes::from(const Value& metadata) {
  std::array<std::uint64_t, kLlmcSizeKeys.size()> words{};
  for (std::size_t index = 0; index < words.size(); ++index) {
    const std::optional<std::uint64_t> word = metadata[kLlmcSizeKeys.at(index)].count();
    if (!word || !std::in_range<std::int32_t>(*word)) return std::nullopt;
    words.at(index) = *word;
  }
  return LlmcSizes{words[0], words[1], words[2], words[3], words[4], words[5]};
}

std::array<std::uint64_t, 6> LlmcSizes::words() const {
  return {context, vocab, layers, heads, channels, padded_vocab};
}

Value::Map LlmcSizes::metadata() const {
  Value::Map map;
  for (const std::uint64_t word : words()) map.push_back({kLlmcSizeKeys.at(map.size()), word});
  return map;
}

std::vector<LlmcTensor> llmc_tensors(const LlmcSizes& sizes) {
  const std::uint64_t c = sizes.channels;
  const std::uint64_t l = sizes.layers;
  return {{"wte", {sizes.padded_vocab, c}, false, "wte.weight"},
          {"wpe", {sizes.context, c}, false, "wpe.weight"},
          {"ln1w", {l, c}, true, "ln_1.weight"},
          {"ln1b", {l, c}, true, "ln_1.bias"},
          {"qkvw", {l, 3 * c, c}, true, "attn.c_attn.weight"},
          {"qkvb", {l, 3 * c}, true, "attn.c_attn.bias"},
          {"attprojw", {l, c, c}, true, "attn.c_proj.weight"},
          {"attprojb", {l, c}, true, "attn.c_proj.bias"},
          {"ln2w", {l, c}, true, "ln_2.weight"},
          {"ln2b", {l, c}, true, "ln_2.bias"},
          {"fcw", {l, 4 * c, c}, true, "mlp.c_fc.weight"},
          {"fcb", {l, 4 * c}, true, "mlp.c_fc.bias"},
          {"fcprojw", {l, c, 4 * c}, true, "mlp.c_proj.weight"},
          {"fcprojb", {l, c}, true, "mlp.c_proj.bias"},
          {"lnfw", {c}, false, "ln_f.weight"},
          {"lnfb", {c}, false, "ln_f.bias"}};
}

Result<Shape> sliced_shape(const LlmcTensor& tensor, std::uint64_t slices) {
  const std::uint64_t each = Size::product(std::span(tensor.shape).subspan(tensor.stacked ? 1 : 0)).saturated();
  if (each % slices != 0) return fail(Code::MalformedFile, "{} cannot be cut into {} slices.", tensor.name, slices);
  return Shape{tensor.stacked ? tensor.shape.front() : 1, slices, each / slices};
}

std::string llmc_model_name(std::uint64_t step) { return fmt::format("model_{:08}.bin", step); }
std::string llmc_marker_name(std::uint64_t step) { return fmt::format("DONE_{:08}", step); }
std::string llmc_state_name(std::uint64_t step, std::uint64_t rank) {
  return fmt::format("state_{:08}_{:05}.bin", step, rank);
}

std::optional<std::uint64_t> llmc_step_of(std::string_view name) {
  const std::string_view rest = name.substr(name.find('_') + 1);
  const std::optional<std::uint64_t> step = parse_count(rest.substr(0, rest.find_first_of("_.")));
  if (!step) return std::nullopt;
  const std::uint64_t rank = parse_count(name.substr(name.rfind('_') + 1, 5)).value_or(0);
  const bool fits =
      name == llmc_model_name(*step) || name == llmc_marker_name(*step) || name == llmc_state_name(*step, rank);
  return fits ? step : std::nullopt;
}

}  // namespace ckpt::foreign
