#include "trainer/train/flags.h"

#include <algorithm>
#include <array>
#include <boost/algorithm/string.hpp>
#include <cmath>

#include "format/base/json.h"
#include "trainer/data/dataset.h"

namespace ckpt {
namespace {

using F = TrainFlags;
using Patterns = std::vector<std::string>;

constexpr std::uint64_t kMostSkipped = 1 << 26;  // about a second of seeking

// clang-format off
const auto kFlags = std::to_array<Flag>({
    {"train", &F::train, OnChange::recorded, "GLOB", "Data", "Training data: text or llm.c token shards"},
    {"val", &F::val, OnChange::recorded, "GLOB", "Data", "Validation data"},
    {"tokenizer", &F::tokenizer, OnChange::recorded, "PATH", "Data", "A tokenizer.json, or a model that has one; by default that of --init, else text is bytes"},
    {"no-shuffle", &F::no_shuffle, OnChange::guarded, "", "Data", "Take the batches in the order of the files"},
    {"skip-batches", &F::skip_batches, OnChange::recorded, "N", "Data", "Batches to pass over, in total: a resume skips those that it has not yet", 0, kMostSkipped},
    {"init", &F::init, OnChange::ignored, "PATH", "Model", "Start from these weights, and train them all"},
    {"continue-from", &F::continue_from, OnChange::ignored, "PATH", "Model", "Take its roles, moments, step and data position too"},
    {"param-names", &F::param_names, OnChange::ignored, "PATH", "Model", "For --continue-from: its optimizer's parameters in order, one name a line"},
    {"assume-model-order", &F::assume_model_order, OnChange::ignored, "", "Model", "For --continue-from: take each of its groups to be in the model's order"},
    {"freeze", &F::freeze, OnChange::refused, "NAMES", "Model", "Weights not to train, as a pattern such as 'h.[0-5].*'"},
    {"arch", &F::arch, OnChange::refused, "gpt2|llama|qwen2|qwen3", "Model", "Architecture of a new model"},
    {"layers", &F::layers, OnChange::refused, "N", "Model", "Blocks of a new model", 1},
    {"heads", &F::heads, OnChange::refused, "N", "Model", "Attention heads", 1},
    {"channels", &F::channels, OnChange::refused, "N", "Model", "Width; a multiple of the heads, unless --head-size is given", 1},
    {"context", &F::context, OnChange::refused, "N", "Model", "Positions; by default --seq", 1},
    {"vocab", &F::vocab, OnChange::refused, "N", "Model", "Tokens; by default the tokenizer's, else 257 for text, else 50257", 1},
    {"hidden", &F::hidden, OnChange::refused, "N", "Model", "Width of the MLP; by default 4 x the channels for GPT-2, else about 8/3 x", 1},
    {"kv-heads", &F::kv_heads, OnChange::refused, "N", "Model", "Key and value heads, but not of GPT-2; by default --heads", 1},
    {"head-size", &F::head_size, OnChange::refused, "N", "Model", "Width of a head, but not of GPT-2; by default --channels / --heads", 1},
    {"rope-theta", &F::rope_theta, OnChange::refused, "X", "Model", "Base of the rotary positions; by default 10000"},
    {"untied", &F::untied, OnChange::refused, "", "Model", "Give the head a matrix of its own"},
    {"norm", &F::norm, OnChange::refused, "layer|rms|group|batch", "Model", "By default layer for GPT-2, else rms"},
    {"norm-groups", &F::norm_groups, OnChange::refused, "N", "Model", "Groups of channels for --norm group; by default --heads", 1},
    {"seed", &F::seed, OnChange::refused, "N", "Model", "Seed of a new model's weights", 0, 0xffff'ffff},
    {"steps", &F::steps, OnChange::recorded, "N", "Updates", "Updates in total; a larger number extends a finished run"},
    {"batch", &F::batch, OnChange::guarded, "N", "Updates", "Sequences in a batch", 1},
    {"seq", &F::seq, OnChange::guarded, "N", "Updates", "Tokens in a sequence; by default 64, or the context if less", 1},
    {"accumulate", &F::accumulate, OnChange::guarded, "N", "Updates", "Batches in an update, over all ranks", 1, 1 << 20},
    {"lr", &F::lr, OnChange::guarded, "X", "Updates", "Learning rate, at its highest"},
    {"warmup", &F::warmup, OnChange::guarded, "N", "Updates", "Updates over which the rate climbs to --lr"},
    {"schedule", &F::schedule, OnChange::guarded, "constant|cosine|linear", "Updates", "How the rate falls after the warm-up"},
    {"horizon", &F::horizon, OnChange::guarded, "N", "Updates", "Last update of the fall; by default the --steps that the run is created with", 1},
    {"min-lr", &F::min_lr, OnChange::guarded, "X", "Updates", "Rate at the end of the fall, and after it"},
    {"clip", &F::clip, OnChange::guarded, "X", "Updates", "Scale the gradient down to this norm; 0, the default, is never"},
    {"weight-decay", &F::weight_decay, OnChange::guarded, "X", "Updates", "Decoupled decay of the matrices"},
    {"beta1", &F::beta1, OnChange::guarded, "X", "Updates", "AdamW's decay of the first moment", 0, 1},
    {"beta2", &F::beta2, OnChange::guarded, "X", "Updates", "AdamW's decay of the second moment", 0, 1},
    {"eps", &F::eps, OnChange::guarded, "X", "Updates", "AdamW's epsilon"},
    {"precision", &F::precision, OnChange::guarded, "f32|bf16", "Updates", "Of the matrix products; bf16 is faster on a CPU with avx512_bf16. Weights and moments stay f32"},
    {"val-every", &F::val_every, OnChange::recorded, "N", "Along the way", "Updates between validations; 0 is never"},
    {"val-batches", &F::val_batches, OnChange::recorded, "N", "Along the way", "Batches in a validation", 1},
    {"sample-every", &F::sample_every, OnChange::recorded, "N", "Along the way", "Updates between samples; 0, the default, is never"},
    {"sample-tokens", &F::sample_tokens, OnChange::recorded, "N", "Along the way", "Tokens in a sample", 0, 1'000'000},
    {"save-every", &F::save_every, OnChange::recorded, "WHEN", "Along the way", "Updates between saves, or a time such as 10m; the last step is always saved"},
    {"keep", &F::keep, OnChange::recorded, "N", "Along the way", "Newest steps to keep; 0, the default, keeps all"},
    {"keep-every", &F::keep_every, OnChange::recorded, "N", "Along the way", "Also save and keep the steps that are multiples of N"},
    {"keep-best", &F::keep_best, OnChange::recorded, "[N]", "Along the way", "Also save and keep the step, or the N steps, with the lowest validation loss"},
    {"recompute", &F::recompute, OnChange::recorded, "", "Machine", "Form activations again instead of keeping them. It changes no result"},
    {"threads", &F::threads, OnChange::recorded, "N", "Machine", "Threads; by default all. They change no result", 0, kMaxThreads},
    {"save-buffer", &F::save_buffer, OnChange::recorded, "SIZE", "Machine", "Memory for a background save, as 512M; by default 2/3 of the state"},
    {"changed-for-step", &F::changed_for_step, OnChange::ignored, "N", "", ""},
    {"skips", &F::skips, OnChange::ignored, "SKIP", "", ""},
    {"kernels", &F::kernels, OnChange::ignored, "fused|unfused", "", ""},
    {"began-with", &F::began_with, OnChange::ignored, "STAMP", "", ""},
    {"measures", &F::measures, OnChange::ignored, "STAMP", "", ""},
    {"validation-failed-at", &F::validation_failed_at, OnChange::ignored, "N", "", "", 1},
});
// clang-format on

std::string key_of(const Flag& flag) { return boost::replace_all_copy(std::string(flag.name), "-", "_"); }

// Parses a number from the front of the text, and leaves the rest.
std::optional<double> take_number(std::string_view& text) {
  const std::string_view digits = text.substr(0, text.find_first_not_of("0123456789.eE+-"));
  text.remove_prefix(digits.size());
  return parse_amount(digits);
}

// What each kind of flag accepts. Each returns what the flag needs, or nothing if it has that.
struct Setter {
  const Flag& flag;
  const Value& value;
  TrainFlags& flags;

  std::string operator()(std::uint64_t F::*member) const {
    const bool is_switch = member == &F::keep_best && value.as<bool>() != nullptr;
    const std::optional<std::uint64_t> count = is_switch ? (value == true ? 1 : 0) : value.count();
    if (!count || *count < flag.least) return say("a whole number from {} on", flag.least);
    if (*count > flag.most) return say("a whole number up to {}", flag.most);
    flags.*member = *count;
    return "";
  }

  std::string operator()(double F::*member) const {
    const std::optional<double> number = value.number();
    if (flag.most == 1 && !(number && *number >= 0 && *number < 1)) return "a number from 0 to below 1";
    if (!number || !std::isfinite(*number) || *number < 0) return "a finite number that is not negative";
    if (member == &F::eps && static_cast<float>(*number) == 0) return "a number above 0";
    if (member == &F::rope_theta && *number < 1) return "a number from 1 on";
    flags.*member = *number;
    return "";
  }

  std::string operator()(bool F::*member) const {
    if (value.as<bool>() == nullptr) return "true or false";
    flags.*member = *value.as<bool>();
    return "";
  }

  std::string operator()(std::string F::*member) const {
    const bool steps = member == &F::save_every && value.count();
    const std::string text = steps                                ? flag_text(value)
                             : value.as<std::string>() != nullptr ? *value.as<std::string>()
                                                                  : "";
    if (member == &F::save_buffer && !parse_size(text)) return "a size such as 512M or 2G";
    if (member == &F::save_every && !parse_interval(text))
      return "a whole number of updates, or a time such as 90s, 10m or 2h";
    std::vector<std::string> choices;
    boost::split(choices, flag.value_name, [](char letter) { return letter == '|'; });
    if (choices.size() > 1 && std::ranges::count(choices, text) == 0) return "one of " + boost::join(choices, ", ");
    if (text.empty()) return "a path";
    flags.*member = text;
    return "";
  }

  std::string operator()(Patterns F::*member) const {
    (flags.*member).clear();
    for (const Value& pattern : value.as<Value::List>() != nullptr ? *value.as<Value::List>() : Value::List{value}) {
      const auto* text = pattern.as<std::string>();
      if (text == nullptr || text->empty()) return "a name or a pattern";
      if (member == &F::skips && !parse_skip(*text)) return "an update and a total, as \"21:1\"";
      (flags.*member).push_back(*text);
    }
    return "";
  }
};

Value scalar_of(const nlohmann::json& json) {
  if (json.is_boolean()) return json.get<bool>();
  if (json.is_number_unsigned()) return json.get<std::uint64_t>();
  if (json.is_number()) return json.get<double>();
  return json.is_string() ? Value(json.get<std::string>()) : Value();
}

}  // namespace

std::span<const Flag> all_flags() { return kFlags; }

const Flag* find_flag(std::string_view name) {
  const auto* const found = std::ranges::find(kFlags, name, &Flag::name);
  return found != kFlags.end() ? found : nullptr;
}

Status add_typed(FlagValues& values, const Flag& flag, const std::string& text) {
  Value& value = values[flag.name];
  const std::string_view kind = flag.value_name;
  const std::string word = boost::to_lower_copy(text);
  if ((kind.empty() || kind == "[N]") && (word.empty() || word == "true" || word == "false")) {
    value = word != "false";
  } else if (std::holds_alternative<Patterns F::*>(flag.member) && !text.empty()) {
    if (value.as<Value::List>() == nullptr) value = Value::List();
    value.as<Value::List>()->emplace_back(kind == "GLOB" ? absolute_pattern(text) : text);
    return {};
  } else if (kind == "PATH" && !text.empty()) {
    value = absolute_path(text).string();
  } else if ((kind == "N" || kind == "[N]" || kind == "WHEN") && parse_count(text)) {
    value = *parse_count(text);
  } else if (kind == "X" && parse_amount(text)) {
    value = *parse_amount(text);
  } else {
    value = text;
  }
  TrainFlags trial;
  return apply_flags({{flag.name, value}}, trial);
}

Status apply_flags(const FlagValues& values, TrainFlags& flags) {
  for (const Flag& flag : kFlags) {
    const auto found = values.find(flag.name);
    if (found == values.end()) continue;
    const std::string needed = std::visit(Setter{flag, found->second, flags}, flag.member);
    if (!needed.empty())
      return fail(Code::BadUsage, "--{} needs {}, not {}.", flag.name, needed, flag_text(found->second));
  }
  return {};
}

Value flag_value(const Flag& flag, const TrainFlags& flags) {
  return std::visit(
      [&]<class T>(T F::*member) -> Value {
        if constexpr (std::is_same_v<T, Patterns>) {
          return Value::List((flags.*member).begin(), (flags.*member).end());
        } else if constexpr (std::is_same_v<T, std::string>) {
          const std::optional<std::uint64_t> steps =
              member == &F::save_every ? parse_count(flags.*member) : std::nullopt;
          return steps ? Value(*steps) : Value(flags.*member);
        } else if constexpr (std::is_same_v<T, std::uint64_t>) {
          return member == &F::keep_best && flags.*member <= 1 ? Value(flags.*member == 1) : Value(flags.*member);
        } else {
          return flags.*member;
        }
      },
      flag.member);
}

std::string flag_text(const Value& value) { return json_line(plain_json(value)); }

std::string encode_flags(const TrainFlags& flags) {
  Json object = Json::object();
  for (const Flag& flag : kFlags) {
    const Value value = flag_value(flag, flags);
    const bool unset = value == "" || value == Value::List() || value.count().value_or(flag.least) < flag.least;
    const bool from_model = flag.on_change == OnChange::refused && (value == false || value == 0.0);
    const bool not_assumed = flag.on_change == OnChange::ignored && value == false;
    if (!unset && !from_model && !not_assumed) object[key_of(flag)] = plain_json(value);
  }
  return object.dump(2, ' ', false, Json::error_handler_t::replace) + "\n";
}

Result<FlagValues> decode_flags(std::string_view json) {
  // Not an ordered object, which copies its members as it grows, by a recursion as deep as their nesting.
  nlohmann::json object;
  const char* way_out = "Mend it, or delete it and give the flags again.";
  try {
    object = nlohmann::json::parse(json);
  } catch (const nlohmann::json::exception& error) {
    return fail(Code::MalformedRunFile, "this is not JSON in UTF-8: {}. {}", syntax_error_text(error), way_out);
  }
  if (!object.is_object()) return fail(Code::MalformedRunFile, "this is not a JSON object. {}", way_out);
  FlagValues values;
  for (const auto& entry : object.items()) {
    const auto flag = std::ranges::find(kFlags, entry.key(), key_of);
    if (flag == kFlags.end()) return fail(Code::MalformedRunFile, "\"{}\" is not a flag. {}", entry.key(), way_out);
    Value::List items;
    for (const nlohmann::json& item : entry.value()) items.push_back(scalar_of(item));
    values[flag->name] = entry.value().is_array() ? Value(std::move(items)) : scalar_of(entry.value());
  }
  TrainFlags trial;
  if (const Status valid = apply_flags(values, trial); !valid) {
    return fail(Code::MalformedRunFile, "{} {}", valid.error().message, way_out);
  }
  return values;
}

std::optional<std::uint64_t> parse_size(std::string_view text) {
  const std::optional<double> number = take_number(text);
  std::string unit = boost::to_upper_copy(boost::trim_copy(std::string(text)));
  if (unit.ends_with('B')) unit.pop_back();
  const bool binary = unit.size() == 2 && unit.back() == 'I';
  const std::size_t power = unit.empty() ? 0 : std::string_view("KMGT").find(unit.front()) + 1;
  if (!number || (!unit.empty() && power == 0) || unit.size() > (binary ? 2 : 1)) return std::nullopt;
  const double bytes = *number * std::pow(binary ? 1024 : 1000, power);
  if (!(bytes >= 0 && bytes < 0x1p63)) return std::nullopt;
  return static_cast<std::uint64_t>(bytes);
}

std::optional<Skip> parse_skip(std::string_view text) {
  const std::size_t colon = text.find(':');
  const std::optional<std::uint64_t> update = parse_count(text.substr(0, colon));
  const std::optional<std::uint64_t> total = parse_count(text.substr(colon + 1));
  if (colon == std::string_view::npos || !update || !total || *total > kMostSkipped) return std::nullopt;
  return Skip{*update, *total};
}

Stamp parse_stamp(std::string_view text) {
  const std::size_t colon = text.find(':');
  if (colon == std::string_view::npos) return {.digest = std::string(text)};
  return {parse_count(text.substr(0, colon)), std::string(text.substr(colon + 1))};
}

}  // namespace ckpt
