#include "tools/cli/command.h"
#include "tools/cli/output.h"
#include "trainer/data/encoding.h"
#include "trainer/data/tokenizer_files.h"

namespace ckpt::cli {
namespace {

class TokenizeCommand final : public Command {
 public:
  [[nodiscard]] Help help() const override {
    return {"tokenize", "Encode text into an llm.c token shard",
            "  ckpt tokenize book.txt --tokenizer gpt2/tokenizer.json -o book.bin\n"
            "  ckpt tokenize 'texts/*.txt' --tokenizer gpt2 --end-of-text -o train.bin --val val.bin"};
  }

  std::vector<Argument> arguments() override {
    return {positionals("FILE", patterns_, "Text in UTF-8: files or patterns"),
            required(option("--tokenizer", "PATH", tokenizer_,
                            "A tokenizer.json or llm.c's tokenizer.bin, or a folder or a checkpoint that has one")),
            required(option("--out,-o", "SHARD", out_, "The shard to write")),
            flag("--end-of-text", marks_files_, "Put an end of text before each file"),
            option("--val", "SHARD", val_, "A second shard, which takes the first tokens"),
            count_option("--val-tokens", val_tokens_, 1, say("How many it takes ({})", kValTokens)),
            threads_option(threads_)};
  }

  Result<int> run() override {
    CKPT_TRY(check_flags());
    FileSystem& fs = any_file_system();
    const Dataset text = CKPT_TRY(open_dataset(fs, patterns_));
    const TokenizerChoice choice =
        CKPT_TRY(choose_tokenizer(fs, {.named = tokenizer_, .reads_text = true}, open_options(threads_)));
    const ShardRequest request{out_, marks_files_, val_, val_tokens_ != 0 ? val_tokens_ : kValTokens};
    const Result<std::uint64_t> written = write_shards(fs, text, choice.vocabulary, request, until_signal(threads_));
    if (!written && caught_signal() != 0) return 128 + caught_signal();
    const std::uint64_t tokens = CKPT_TRY(written);
    if (!val_.empty()) print(say("{}: {} tokens", val_, with_commas(request.val_tokens)));
    print(say("{}: {} tokens", out_, with_commas(tokens)));
    return 0;
  }

 private:
  static constexpr std::uint64_t kValTokens = 32768;

  [[nodiscard]] Status check_flags() const {
    if (out_.empty() || tokenizer_.empty()) return fail(Code::BadUsage, "--out and --tokenizer need a path.");
    if (val_.empty() && val_tokens_ != 0) return fail(Code::BadUsage, "--val-tokens needs --val, the shard for them.");
    if (!val_.empty() && canonical_path(val_) == canonical_path(out_))
      return fail(Code::BadUsage, "--val and --out are the same file.");
    return {};
  }

  std::vector<std::string> patterns_;
  std::string tokenizer_, out_, val_;
  bool marks_files_ = false;
  std::uint64_t val_tokens_ = 0;
  unsigned threads_ = available_threads();
};

}  // namespace

std::unique_ptr<Command> tokenize_command() { return std::make_unique<TokenizeCommand>(); }

}  // namespace ckpt::cli
