#include "trainer/flags.h"

#include <algorithm>
#include <array>
#include <boost/algorithm/string.hpp>
#include <charconv>
#include <cmath>

#include "format/json.h"
#include "trainer/data/dataset.h"

namespace ckpt {
namespace {

using F = TrainFlags;
using Patterns = std::vector<std::string>;

// clang-format off
const auto kFlags = std::to_array<Flag>({
    {"train", &F::train, OnChange::recorded, "GLOB", "Data", "Training data: text, read as bytes, or llm.c token shards"},
    {"val", &F::val, OnChange::recorded, "GLOB", "Data", "Validation data"},
    {"tokenizer", &F::tokenizer, OnChange::recorded, "PATH", "Data", "An llm.c tokenizer, to show samples; kept in the checkpoint"},
    {"no-shuffle", &F::no_shuffle, OnChange::guarded, "", "Data", "Take the batches in the order of the files"},
    {"init", &F::init, OnChange::ignored, "PATH", "Model", "Start from these weights, and train them all"},
    {"continue-from", &F::continue_from, OnChange::ignored, "PATH", "Model", "Take its roles, moments, step and data position too"},
    {"layers", &F::layers, OnChange::refused, "N", "Model", "Blocks of a new model", 1},
    {"heads", &F::heads, OnChange::refused, "N", "Model", "Attention heads", 1},
    {"channels", &F::channels, OnChange::refused, "N", "Model", "Width; a multiple of the heads", 1},
    {"context", &F::context, OnChange::refused, "N", "Model", "Positions; by default --seq", 1},
    {"vocab", &F::vocab, OnChange::refused, "N", "Model", "Tokens; by default 257 for text, else the tokenizer's, else 50257", 1},
    {"seed", &F::seed, OnChange::refused, "N", "Model", "Seed of a new model's weights", 0, 0xffff'ffff},
    {"steps", &F::steps, OnChange::recorded, "N", "Updates", "Updates in total; a larger number extends a finished run"},
    {"batch", &F::batch, OnChange::guarded, "N", "Updates", "Sequences in a batch", 1},
    {"seq", &F::seq, OnChange::guarded, "N", "Updates", "Tokens in a sequence; by default 64, or the context if less", 1},
    {"lr", &F::lr, OnChange::guarded, "X", "Updates", "Learning rate, constant"},
    {"weight-decay", &F::weight_decay, OnChange::guarded, "X", "Updates", "Decoupled decay of the matrices"},
    {"beta1", &F::beta1, OnChange::guarded, "X", "Updates", "AdamW's decay of the first moment", 0, 1},
    {"beta2", &F::beta2, OnChange::guarded, "X", "Updates", "AdamW's decay of the second moment", 0, 1},
    {"eps", &F::eps, OnChange::guarded, "X", "Updates", "AdamW's epsilon"},
    {"val-every", &F::val_every, OnChange::recorded, "N", "Along the way", "Updates between validations; 0 is never"},
    {"val-batches", &F::val_batches, OnChange::recorded, "N", "Along the way", "Batches in a validation", 1},
    {"sample-every", &F::sample_every, OnChange::recorded, "N", "Along the way", "Updates between samples; 0, the default, is never"},
    {"sample-tokens", &F::sample_tokens, OnChange::recorded, "N", "Along the way", "Tokens in a sample", 0, 1'000'000},
    {"save-every", &F::save_every, OnChange::recorded, "N", "Along the way", "Updates between saves; the last step is always saved"},
    {"keep", &F::keep, OnChange::recorded, "N", "Along the way", "Newest steps to keep; 0, the default, keeps all"},
    {"threads", &F::threads, OnChange::recorded, "N", "Machine", "Threads; by default all. They change no result", 0, kMaxThreads},
    {"save-buffer", &F::save_buffer, OnChange::recorded, "SIZE", "Machine", "Memory for a background save, as 512M; by default 2/3 of the state"},
    {"changed-for-step", &F::changed_for_step, OnChange::ignored, "N", "", ""},
});
// clang-format on

std::string key_of(const Flag& flag) { return boost::replace_all_copy(std::string(flag.name), "-", "_"); }

// Parses a number from the front of the text, and leaves the rest.
std::optional<double> take_number(std::string_view& text) {
  double number = 0;
  const std::from_chars_result parsed = std::from_chars(text.data(), text.data() + text.size(), number);
  if (parsed.ec != std::errc()) return std::nullopt;
  text.remove_prefix(parsed.ptr - text.data());
  return number;
}

// What each kind of flag accepts. Each returns what the flag needs, or nothing if it has that.
struct Setter {
  const Flag& flag;
  const Value& value;
  TrainFlags& flags;

  std::string operator()(std::uint64_t F::*member) const {
    const std::optional<std::uint64_t> count = value.count();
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
    flags.*member = *number;
    return "";
  }

  std::string operator()(bool F::*member) const {
    if (value.as<bool>() == nullptr) return "true or false";
    flags.*member = *value.as<bool>();
    return "";
  }

  std::string operator()(std::string F::*member) const {
    const auto* text = value.as<std::string>();
    if (member == &F::save_buffer && !(text != nullptr && parse_size(*text))) return "a size such as 512M or 2G";
    if (text == nullptr || text->empty()) return "a path";
    flags.*member = *text;
    return "";
  }

  std::string operator()(Patterns F::*member) const {
    (flags.*member).clear();
    for (const Value& pattern : value.as<Value::List>() != nullptr ? *value.as<Value::List>() : Value::List{value}) {
      const auto* text = pattern.as<std::string>();
      if (text == nullptr || text->empty()) return "a file's name or a pattern";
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

Status add_typed(FlagValues& values, const Flag& flag, const std::string& text) {
  Value& value = values[flag.name];
  std::string_view rest = text;
  if (std::holds_alternative<bool F::*>(flag.member)) {
    value = true;
  } else if (std::holds_alternative<Patterns F::*>(flag.member) && !text.empty()) {
    if (value.as<Value::List>() == nullptr) value = Value::List();
    value.as<Value::List>()->emplace_back(absolute_pattern(text));
    return {};
  } else if (std::string_view(flag.value_name) == "PATH" && !text.empty()) {
    value = std::filesystem::absolute(text).string();
  } else if (std::holds_alternative<std::uint64_t F::*>(flag.member) && parse_count(text)) {
    value = *parse_count(text);
  } else if (const auto number = take_number(rest);
             std::holds_alternative<double F::*>(flag.member) && number && rest.empty()) {
    value = *number;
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
    if (!unset) object[key_of(flag)] = plain_json(value);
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

}  // namespace ckpt
