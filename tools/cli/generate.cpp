#include <unistd.h>

#include <chrono>

#include "format/base/json.h"
#include "format/io/files.h"
#include "format/layout/checked.h"
#include "tools/cli/command.h"
#include "tools/cli/output.h"
#include "trainer/data/tokenizer_files.h"
#include "trainer/infer/inference.h"
#include "trainer/infer/sampler.h"
#include "trainer/text/characters.h"

namespace ckpt::cli {
namespace {

// Without a tokenizer or a prompt, a model of up to this many tokens is taken to write bytes.
constexpr std::uint64_t kLargestByteVocab = 512;

// At once. On a terminal, no control character but a newline and a tab acts as one.
Status stream(std::string_view text) {
  static const bool terminal = isatty(STDOUT_FILENO) != 0;
  std::string shown;
  for (std::size_t end = 0; terminal && (end = text.find_first_of("\n\t")) != text.npos; text.remove_prefix(end + 1)) {
    shown += printable(text.substr(0, end)) + text[end];
  }
  shown += terminal ? printable(text) : text;
  return print_bytes(bytes_of(shown)).and_then(finish_output);
}

class GenerateCommand final : public Command {
 public:
  [[nodiscard]] Help help() const override {
    return {"generate", "Let a model go on from a prompt",
            "  ckpt generate run --prompt 'ROMEO:' --tokens 200 --temperature 0.8 --top-p 0.95\n"
            "  ckpt generate gpt2 --prompt 'The capital of France' --temperature 0\n"
            "  ckpt generate gpt2_124M.bin --tokenizer gpt2_tokenizer.bin --seed 7"};
  }

  std::vector<Argument> arguments() override {
    return {positional("PATH", path_, "A model in any format, or a run folder"),
            option("--prompt", "TEXT", prompt_, "What the text starts with; by default nothing"),
            count_option("--tokens,--max-tokens", most_tokens_, 0, say("The most tokens to add ({})", most_tokens_)),
            real_option("--temperature", sampling_.temperature, "a number from 0 on",
                        "Divides the logits; 0 takes the likeliest token (1)"),
            count_option("--top-k", sampling_.top_k, 0, "Draw from only the N likeliest; 0, the default, is all"),
            real_option("--top-p", sampling_.top_p, "a number above 0 and up to 1",
                        "Draw from only the likeliest that have this much of the probability (1)",
                        [](double x) { return x > 0 && x <= 1; }),
            count_option("--seed", sampling_.seed, 0, say("Seed of the draws ({})", sampling_.seed)),
            flag("--no-stop", no_stop_, "Go on past an end of text"),
            option("--tokenizer", "PATH", tokenizer_, "The tokenizer; by default the model's"),
            flag("--json", json_, "Print one JSON object at the end, with the tokens"),
            threads_option(threads_)};
  }

  Result<int> run() override {
    const OpenOptions options = open_options(threads_);
    const StoredModel model = CKPT_TRY(StoredModel::open(any_file_system(), path_, options));
    const Vocabulary vocabulary = CKPT_TRY(vocabulary_of(model, options));
    const Generation generation = CKPT_TRY(plan(vocabulary, model.config()));
    const std::uint64_t positions = (Size(generation.prompt.size()) + most_tokens_).saturated();
    const State state = CKPT_TRY(model.load(Decoder::working_bytes(model.config(), positions), "fewer --tokens"));
    Decoder decoder = CKPT_TRY(Decoder::create(model.config(), state, positions));
    CKPT_TRY(json_ ? report(decoder, generation, vocabulary) : write(decoder, generation, vocabulary));
    return 0;
  }

 private:
  [[nodiscard]] Result<Vocabulary> vocabulary_of(const StoredModel& model, const OpenOptions& options) const {
    const std::uint64_t vocab = model.config().vocab;
    const TokenizerRequest request{&model.source(), vocab, tokenizer_, !prompt_.empty(),
                                   !prompt_.empty() || vocab <= kLargestByteVocab};
    TokenizerChoice choice = CKPT_TRY(choose_tokenizer(any_file_system(), request, options));
    if (!choice.warning.empty()) {
      remark(choice.warning);
    } else if (!has_tokenizer(choice.files) && vocab != kByteVocab) {
      remark(say("Warning: the model has no tokenizer, so tokens are shown as {}. Give its --tokenizer.",
                 choice.vocabulary.can_encode() ? "raw bytes" : "numbers"));
    }
    return std::move(choice.vocabulary);
  }

  [[nodiscard]] Result<Generation> plan(const Vocabulary& vocabulary, const ModelConfig& config) const {
    Generation generation{vocabulary.prefix(), vocabulary.prefix().size(), vocabulary.stops(), most_tokens_, sampling_};
    if (no_stop_) generation.stops.clear();
    std::vector<std::int32_t>& prompt = generation.prompt;
    CKPT_TRY(at("--prompt", vocabulary.encode(prompt_, {.threads = 1}, [&](std::span<const std::int32_t> tokens) {
      prompt.insert(prompt.end(), tokens.begin(), tokens.end());
      return Status();
    })));
    if (prompt.empty()) prompt.push_back(vocabulary.end_of_text());
    if (const std::int32_t top = std::ranges::max(prompt); static_cast<std::uint64_t>(top) >= config.vocab) {
      return fail(
          Code::BadData,
          "the prompt's \"{}\" is token {}, beyond the model's vocabulary of {}. Use the model's own tokenizer.",
          vocabulary.piece(top), top, config.vocab);
    }
    if (prompt.size() > config.context) {
      remark(say("Warning: the prompt has {} tokens, of which the model sees only the last {}.",
                 with_commas(prompt.size()), with_commas(config.context)));
    }
    return generation;
  }

  Status write(Decoder& decoder, const Generation& generation, const Vocabulary& vocabulary) const {
    CharacterStream characters;
    CKPT_TRY(stream(characters.add(prompt_)));
    CKPT_TRY(generate(decoder, generation,
                      [&](std::int32_t token) { return stream(characters.add(vocabulary.piece(token))); }));
    return stream(characters.finish() + "\n");
  }

  static Status report(Decoder& decoder, const Generation& generation, const Vocabulary& vocabulary) {
    std::vector<std::int32_t> tokens;
    std::string text;
    const auto start = std::chrono::steady_clock::now();
    const bool stopped = CKPT_TRY(generate(decoder, generation, [&](std::int32_t token) {
      tokens.push_back(token);
      text += vocabulary.piece(token);
      return Status();
    }));
    const std::chrono::duration<double, std::milli> elapsed = std::chrono::steady_clock::now() - start;
    print(json_line({{"text", text},
                     {"tokens", tokens},
                     {"prompt_tokens", generation.prompt},
                     {"stopped", stopped},
                     {"ms", elapsed.count()}}));
    return {};
  }

  std::string path_, prompt_, tokenizer_;
  std::uint64_t most_tokens_ = 128;
  Sampling sampling_;
  bool no_stop_ = false, json_ = false;
  unsigned threads_ = available_threads();
};

}  // namespace

std::unique_ptr<Command> generate_command() { return std::make_unique<GenerateCommand>(); }

}  // namespace ckpt::cli
