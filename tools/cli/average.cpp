#include "tools/convert/average.h"

#include <algorithm>
#include <boost/algorithm/string/split.hpp>
#include <boost/algorithm/string/trim.hpp>
#include <cmath>

#include "format/file/examine.h"
#include "tools/cli/command.h"
#include "tools/cli/destination.h"
#include "tools/cli/output.h"
#include "tools/convert/select.h"

namespace ckpt::cli {
namespace {

// Scaled by a power of two so that the largest is near one, which is exact, and keeps the sums from overflowing.
Result<std::vector<double>> parse_weights(const std::string& text, std::size_t count) {
  if (text.empty()) return std::vector<double>(count, 1);
  std::vector<std::string> words;
  boost::split(words, text, [](char byte) { return byte == ','; });
  if (words.size() != count) {
    return fail(Code::BadUsage, "--weights has {} numbers, for {} checkpoints.", words.size(), count);
  }
  std::vector<double> weights;
  for (const std::string& word : words) {
    if (weights.emplace_back(parse_amount(boost::trim_copy(word)).value_or(0)) > 0) continue;
    return fail(Code::BadUsage, "--weights needs numbers above 0 with commas between, unlike \"{}\".", word);
  }
  const int exponent = std::ilogb(std::ranges::max(weights));
  for (double& weight : weights) weight = std::ldexp(weight, -exponent);
  return weights;
}

class AverageCommand final : public Command {
 public:
  [[nodiscard]] Help help() const override {
    return {"average", "Write the mean of several checkpoints' weights",
            "  ckpt average run --last 5 -o mean.ckpt\n"
            "  ckpt average a.pt b.safetensors --weights 1,3 -o soup.safetensors"};
  }

  std::vector<Argument> arguments() override {
    return rewrite_.weights_arguments(
        {positionals("PATH", paths_, "Checkpoints in any formats; with --last, one run folder"),
         count_option("--last", last_, 1, "Take the newest N usable steps of the run"),
         option("--weights", "W,W,...", weights_,
                "How much each counts, in their order or oldest first; by default alike"),
         option("--object", "NAME", object_, "Average this module in place of the model")});
  }

  Result<int> run() override {
    if ((last_ != 0) != (paths_.size() == 1)) {
      return fail(Code::BadUsage, "give two checkpoints or more, or else one run folder and --last N.");
    }
    CKPT_TRY(rewrite_.target());
    const OpenOptions options = CKPT_TRY(rewrite_.options());
    const std::vector<std::unique_ptr<Source>> inputs = CKPT_TRY(open_inputs(options));
    const std::vector<double> weights = CKPT_TRY(parse_weights(weights_, inputs.size()));
    std::vector<std::unique_ptr<Source>> made;
    std::vector<Addend> addends;
    for (const std::unique_ptr<Source>& input : inputs) {
      CKPT_TRY(rewrite_.spare(input->path()));
      made.push_back(CKPT_TRY(only_weights(*input, object_, Keep::description)));
      if (last_ == 0 || !object_.empty()) {
        CKPT_TRY(at(input->path(), examine(*made.back(), options.check, options.work).and_then(&Examination::verdict)));
      }
      if (std::unique_ptr<Source> floats = CKPT_TRY(dequantized(*made.back()))) made.push_back(std::move(floats));
      addends.push_back({made.back().get(), weights[addends.size()]});
    }
    const std::unique_ptr<Source> mean = CKPT_TRY(average(addends, options.work));
    if (const int stopped = CKPT_TRY(rewrite_.write(*mean)); stopped != 0) return stopped;
    if (object_.empty()) remark_on_other_modules(*inputs.back());
    for (const std::unique_ptr<Source>& input : inputs) print(say("{}", input->path()));
    print(say("Wrote the mean of these {} to {}", inputs.size(), rewrite_.destination()));
    return 0;
  }

 private:
  [[nodiscard]] Result<std::vector<std::unique_ptr<Source>>> open_inputs(const OpenOptions& options) const {
    if (last_ != 0) return open_last_steps(any_file_system(), paths_.front(), last_, options);
    std::vector<std::unique_ptr<Source>> inputs;
    for (const std::string& path : paths_) inputs.push_back(CKPT_TRY(open_whole(path, options)));
    return inputs;
  }

  Rewrite rewrite_;
  std::vector<std::string> paths_;
  std::uint64_t last_ = 0;
  std::string weights_;
  std::string object_;
};

}  // namespace

std::unique_ptr<Command> average_command() { return std::make_unique<AverageCommand>(); }

}  // namespace ckpt::cli
