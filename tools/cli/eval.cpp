#include <fmt/ranges.h>
#include <unistd.h>

#include <cmath>
#include <cstdio>

#include "format/io/files.h"
#include "tools/cli/command.h"
#include "tools/cli/output.h"
#include "trainer/data/encoding.h"
#include "trainer/data/tokenizer_files.h"
#include "trainer/infer/inference.h"
#include "trainer/train/flags.h"

namespace ckpt::cli {
namespace {

constexpr std::uint64_t kMaxQuestionsBytes = 256 << 20;

// A percentage on a terminal, gone again at the end.
class Meter {
 public:
  ~Meter() { show(""); }

  [[nodiscard]] OnProgress on_progress() const {
    return [this](std::uint64_t done, std::uint64_t total) { show(fmt::format("{}%", 100 * done / total)); };
  }

 private:
  void show(const std::string& text) const {
    if (shown_) std::fputs(("\r\x1b[K" + text).c_str(), stderr);
  }

  bool shown_ = isatty(STDERR_FILENO) != 0;
};

class EvalCommand final : public Command {
 public:
  [[nodiscard]] Help help() const override {
    return {"eval", "Measure a model's loss on data, or its accuracy on multiple choice",
            "  ckpt eval run --val chapter.txt --val-batches all\n"
            "  ckpt eval gpt2 --val 'data/val_*.bin' --batch 4 --seq 1024 --json\n"
            "  ckpt eval model.bin --hellaswag hellaswag_val.bin"};
  }

  std::vector<Argument> arguments() override {
    Argument val = positionals("--val", val_, "Text, or llm.c token shards");
    val.value_name = "GLOB";
    Argument batches = count_option("--val-batches", batches_, 1, say("Batches to read, or `all` ({})", batches_));
    batches.take = [this, count = batches.take](const std::string& text) {
      all_batches_ = text == "all";
      return all_batches_ ? Status() : count(text);
    };
    return {positional("PATH", path_, "A model in any format, or a run folder"),
            val,
            count_option("--batch", batch_, 1, "Sequences in a batch; by default as the model was trained"),
            count_option("--seq", seq_, 1, "Tokens in a sequence; by default as the model was trained"),
            batches,
            option("--hellaswag", "FILE", questions_, "One of llm.c's multiple-choice files"),
            option("--tokenizer", "PATH", tokenizer_, "The tokenizer for text; by default the model's"),
            flag("--json", json_, "Print one JSON object"),
            threads_option(threads_)};
  }

  Result<int> run() override {
    if (val_.empty() && questions_.empty()) return fail(Code::BadUsage, "give --val or --hellaswag.");
    const StoredModel model = CKPT_TRY(StoredModel::open(fs_, path_, open_options(threads_)));
    std::vector<Question> questions;
    if (!questions_.empty()) {
      questions = CKPT_TRY(at(questions_, read_whole(fs_, questions_, kMaxQuestionsBytes).and_then(parse_questions)));
      CKPT_TRY(at(questions_, check_questions(questions, model.config())));
    }
    std::vector<std::string> scores;  // sentences, or the members of a JSON object
    if (!val_.empty()) scores.push_back(CKPT_TRY(score_data(model)));
    if (!questions.empty()) scores.push_back(CKPT_TRY(score_questions(model, questions)));
    print(json_ ? fmt::format("{{{}}}", fmt::join(scores, ",")) : fmt::format("{}", fmt::join(scores, "\n")));
    return 0;
  }

 private:
  [[nodiscard]] Result<Dataset> open_tokens_of(const StoredModel& model) const {
    const Dataset data = CKPT_TRY(open_dataset(fs_, val_));
    if (!data.is_text() && tokenizer_.empty()) return data;
    const OpenOptions options = open_options(threads_);
    const TokenizerChoice choice = CKPT_TRY(
        choose_tokenizer(fs_, {&model.source(), model.config().vocab, tokenizer_, data.is_text(), true}, options));
    if (!choice.warning.empty()) remark(choice.warning);
    return encode_dataset(fs_, data, choice.vocabulary, options.work);
  }

  [[nodiscard]] Validation validation(const StoredModel& model) const {
    const Value& trained = model.source().catalog().manifest().metadata["trainer"]["loader"];
    const auto size = [&](std::uint64_t given, const char* name, std::uint64_t usual) {
      const std::uint64_t stored = trained[name].count().value_or(0);
      return given != 0 ? given : stored != 0 ? stored : usual;
    };
    return {size(batch_, "batch", TrainFlags().batch), size(seq_, "seq", std::min(kDefaultSeq, model.config().context)),
            all_batches_ ? std::nullopt : std::optional(batches_)};
  }

  [[nodiscard]] Result<std::string> score_data(const StoredModel& model) const {
    const Dataset data = CKPT_TRY(open_tokens_of(model));
    const Validation sizes = validation(model);
    const Meter meter;
    const ValidationLoss result = CKPT_TRY(validation_loss(fs_, model, data, sizes, meter.on_progress()));
    const double perplexity = std::exp(static_cast<double>(result.loss));
    if (json_) {
      return fmt::format(R"("loss":{},"perplexity":{},"tokens":{})", result.loss,
                         std::isfinite(perplexity) ? fmt::format("{}", perplexity) : "null", result.tokens);
    }
    return say("loss {:.4f}, perplexity {:.5g}, over {} tokens in sequences of {}; the data has {}", result.loss,
               perplexity, with_commas(result.tokens), sizes.seq, with_commas(data.tokens()));
  }

  [[nodiscard]] Result<std::string> score_questions(const StoredModel& model,
                                                    const std::vector<Question>& questions) const {
    const Meter meter;
    const std::vector<std::size_t> chosen = CKPT_TRY(choose_endings(model, questions, meter.on_progress()));
    std::uint64_t correct = 0;
    for (std::size_t index = 0; index < chosen.size(); ++index) correct += chosen[index] == questions[index].answer;
    const double accuracy = static_cast<double>(correct) / static_cast<double>(chosen.size());
    if (json_) return fmt::format(R"("accuracy":{},"correct":{},"examples":{})", accuracy, correct, chosen.size());
    return say("accuracy {:.4f}: {} of {} questions", accuracy, with_commas(correct), with_commas(chosen.size()));
  }

  FileSystem& fs_ = any_file_system();
  std::string path_, questions_, tokenizer_;
  std::vector<std::string> val_;
  std::uint64_t batch_ = 0, seq_ = 0, batches_ = TrainFlags().val_batches;
  bool all_batches_ = false, json_ = false;
  unsigned threads_ = available_threads();
};

}  // namespace

std::unique_ptr<Command> eval_command() { return std::make_unique<EvalCommand>(); }

}  // namespace ckpt::cli
