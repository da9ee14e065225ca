#include "trainer/inputs.h"

#include "format/io/files.h"

namespace ckpt {
namespace {

constexpr std::uint64_t kGpt2Vocab = 50257;
constexpr const char* kTokenizerName = "tokenizer.bin";

// A tokenizer that is not given again comes from the checkpoint, so its file need not outlive the first save.
Result<std::string> read_tokenizer(FileSystem& fs, const TrainRequest& request, const Settings& settings) {
  const std::optional<std::size_t> attached =
      settings.source != nullptr ? settings.source->catalog().find(kTokenizerName) : std::nullopt;
  const bool named =
      settings.start == Start::resume ? request.given.contains("tokenizer") : !settings.flags.tokenizer.empty();
  if (named || (!attached && !settings.flags.tokenizer.empty())) {
    const std::string file = CKPT_TRY(read_whole(fs, settings.flags.tokenizer, Vocabulary::kMaxFileBytes));
    CKPT_TRY(at(settings.flags.tokenizer, Vocabulary::parse(file)));
    return file;
  }
  if (!attached) return "";
  const std::size_t field = attached.value();
  std::string file(std::min(settings.source->catalog().field(field).bytes, Vocabulary::kMaxFileBytes), '\0');
  CKPT_TRY(read_range(*settings.source, field, 0, writable_bytes_of(file)));
  return file;
}

}  // namespace

Result<Inputs> open_inputs(FileSystem& fs, const TrainRequest& request, Settings& settings, const Work& /*work*/) {
  TrainFlags& flags = settings.flags;
  Inputs inputs;
  inputs.train = CKPT_TRY(open_dataset(fs, flags.train));
  if (!flags.val.empty()) inputs.val = CKPT_TRY(open_dataset(fs, flags.val));
  std::optional<Vocabulary> tokenizer;
  const std::string tokenizer_file = CKPT_TRY(read_tokenizer(fs, request, settings));
  if (!tokenizer_file.empty()) tokenizer = CKPT_TRY(Vocabulary::parse(tokenizer_file));

  const bool text = inputs.train.is_text() || (inputs.val && inputs.val->is_text());
  if (flags.vocab == 0) flags.vocab = tokenizer ? tokenizer->size() : inputs.train.is_text() ? kByteVocab : kGpt2Vocab;
  if (text && flags.vocab < kByteVocab) {
    return fail(Code::BadUsage, "text is read as bytes, which needs a vocabulary of {}; --vocab is {}.", kByteVocab,
                flags.vocab);
  }
  if (text && tokenizer && !tokenizer->starts_with_bytes()) {
    return fail(Code::BadUsage,
                "text is read as bytes, which are not this tokenizer's tokens. Give token shards instead.");
  }
  if (tokenizer && static_cast<std::uint64_t>(tokenizer->end_of_text()) >= flags.vocab) {
    return fail(Code::BadUsage, "the tokenizer's end of text, {}, is beyond the model's vocabulary of {}.",
                tokenizer->end_of_text(), flags.vocab);
  }
  if (tokenizer) inputs.files[kTokenizerName] = tokenizer_file;
  inputs.vocabulary =
      tokenizer.value_or(inputs.train.is_text() ? Vocabulary::bytes() : Vocabulary::numbers(flags.vocab));
  return inputs;
}

}  // namespace ckpt
