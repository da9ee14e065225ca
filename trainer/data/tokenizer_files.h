// Which tokenizer a command uses: the one that is named, or the model's own, or none.
#pragma once

#include "format/open.h"
#include "trainer/data/vocabulary.h"

namespace ckpt {

struct TokenizerRequest {
  const Source* model = nullptr;
  std::uint64_t vocab = 0;  // the model's; 0 if it is still to be chosen
  std::string named;        // a tokenizer.json, llm.c's tokenizer.bin, a folder or a checkpoint; may be empty
  bool reads_text = false;
  bool likely_bytes = false;  // whether tokens are shown as bytes if there is no tokenizer
};

struct TokenizerChoice {
  SideFiles files;  // the model's, with the named tokenizer in place of its own
  Vocabulary vocabulary;
  std::uint64_t vocab = 0;  // the request's, or else one that fits the tokenizer
  std::string warning;      // for the user, if a model may be misread for want of a usable tokenizer
};

// If text is to be read, the vocabulary can encode it. A model's own tokenizer may be unusable only if none is.
[[nodiscard]] Result<TokenizerChoice> choose_tokenizer(FileSystem& fs, const TokenizerRequest& request,
                                                       const OpenOptions& options);

}  // namespace ckpt
