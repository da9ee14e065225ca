// The trainer's flags: one table that serves the command line, run.json and the comparison at a resume.
#pragma once

#include <cstdint>
#include <map>
#include <span>
#include <string>
#include <variant>
#include <vector>

#include "format/base/result.h"
#include "format/base/value.h"
#include "verify/policy.h"

namespace ckpt {

inline constexpr std::uint64_t kDefaultSeq = 64;

// The defaults. A size of 0 is chosen from the data and the other flags.
struct TrainFlags {
  std::vector<std::string> train, val;
  std::string tokenizer, init, continue_from, param_names;
  bool assume_model_order = false;
  std::uint64_t layers = 4, heads = 4, channels = 128, context = 0, vocab = 0, seed = 42;
  std::string arch = "gpt2", norm;
  std::uint64_t norm_groups = 0, kv_heads = 0, head_size = 0, hidden = 0;
  double rope_theta = 0;
  bool untied = false;
  std::vector<std::string> freeze;
  std::uint64_t batch = 16, seq = 0, accumulate = 1, skip_batches = 0;
  double lr = 3e-4, weight_decay = 0, beta1 = 0.9, beta2 = 0.999, eps = 1e-8, clip = 0, min_lr = 0;
  std::string schedule = "constant", precision = "f32";
  std::uint64_t warmup = 0, horizon = 0;
  bool no_shuffle = false;
  std::uint64_t steps = 1000, val_every = 100, val_batches = 10, sample_every = 0, sample_tokens = 64;
  std::string save_every = "100", save_buffer;
  std::uint64_t keep = 0, keep_every = 0, keep_best = 0, threads = 0;
  bool recompute = false;
  std::uint64_t changed_for_step = 0;  // the first update after the last change that was allowed
  std::vector<std::string> skips;      // where --skip-batches rose, in order, each as "UPDATE:TOTAL"
  std::string kernels;                 // whether their multiply-adds are "fused" or "unfused"
  std::string began_with;              // the Stamp of what --init or --continue-from gave
  std::vector<std::string> measures;   // a Stamp for each step from which validation measured otherwise (measures.h)
  std::uint64_t validation_failed_at = 0;  // the last step that was saved without the validation that was due
};

// What becomes of a flag that is given with another value when the run already has steps.
enum class OnChange {
  ignored,   // it only says how the run starts
  refused,   // it is the model
  guarded,   // it changes the arithmetic, so it needs --allow-change
  recorded,  // it goes into events.jsonl
};

struct Flag {
  const char* name;  // without its dashes
  std::variant<std::vector<std::string> TrainFlags::*, std::string TrainFlags::*, std::uint64_t TrainFlags::*,
               double TrainFlags::*, bool TrainFlags::*>
      member;
  OnChange on_change;
  const char* value_name;  // "GLOB" and "PATH" are made absolute; "a|b" lists the choices
  const char* group;       // empty for what only run.json has
  const char* help;
  std::uint64_t least = 0;
  std::uint64_t most = std::uint64_t{1} << 53;
};

[[nodiscard]] std::span<const Flag> all_flags();
[[nodiscard]] const Flag* find_flag(std::string_view name);

// Some of the flags, by name.
using FlagValues = std::map<std::string, Value, std::less<>>;

// Adds what was typed for a flag; a further pattern joins those before it. A switch takes "", "true" or "false".
[[nodiscard]] Status add_typed(FlagValues& values, const Flag& flag, const std::string& text);

// Sets these flags, checking each one's type and range.
[[nodiscard]] Status apply_flags(const FlagValues& values, TrainFlags& flags);

[[nodiscard]] Value flag_value(const Flag& flag, const TrainFlags& flags);
[[nodiscard]] std::string flag_text(const Value& value);

// run.json, whose keys are the flags' names with underscores.
[[nodiscard]] std::string encode_flags(const TrainFlags& flags);
[[nodiscard]] Result<FlagValues> decode_flags(std::string_view json);

// "512M", "1.5GB", "2GiB" or plain bytes.
[[nodiscard]] std::optional<std::uint64_t> parse_size(std::string_view text);

// From this update on, the run has passed over `total` batches.
struct Skip {
  std::uint64_t update, total;
};
[[nodiscard]] std::optional<Skip> parse_skip(std::string_view text);

// A fingerprint, and the step that it belongs to if there is one.
struct Stamp {
  std::optional<std::uint64_t> step;
  std::string digest;

  [[nodiscard]] std::string text() const { return (step ? std::to_string(*step) + ':' : "") + digest; }
};
[[nodiscard]] Stamp parse_stamp(std::string_view text);

}  // namespace ckpt
