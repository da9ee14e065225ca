// llm.c's tokenizer files and token shards. The input is tried as it is, and with its first four words padded out to
// the 256 of a header, so that no mutation is wasted on the words that mean nothing.
#include "format/foreign/llmc/header.h"
#include "tests/fuzz/target.h"
#include "tests/support/simulated_file_system.h"
#include "trainer/data/dataset.h"
#include "trainer/data/vocabulary.h"

namespace ckpt::fuzz {
namespace {

constexpr std::size_t kUsedBytes = 16;

std::string seed(const LlmcHeader& header, std::string_view rest) {
  return std::string(reinterpret_cast<const char*>(header.data()), kUsedBytes).append(rest);
}

void try_file(std::string_view bytes) {
  if (const Result<Vocabulary> vocabulary = Vocabulary::parse(bytes); accepted(vocabulary)) {
    require(static_cast<std::uint64_t>(vocabulary->end_of_text()) < vocabulary->size(), "end of text is a token");
    require(vocabulary->piece(vocabulary->end_of_text()).size() < 256, "a piece has a length of one byte");
    std::ignore = vocabulary->starts_with_bytes();
  }
  testing::SimulatedFileSystem fs;
  fs.disk.put("shard", bytes);
  const Result<Dataset> data = open_dataset(fs, {"shard"});
  if (!accepted(data)) return;
  const TokenShard& shard = data->shards.front();
  require(shard.start + shard.tokens * shard.width == bytes.size(), "a shard's tokens fill its file");
  accepted(scan_dataset(fs, *data, 50257, {.threads = 1}));
}

}  // namespace

std::vector<std::string> seeds() {
  return {seed({kLlmcTokenizerMagic, 2, 2, 1}, "\1a\2bc"), seed({kLlmcShardMagic, 1, 2}, "abcd"),
          seed({kLlmcWideShardMagic, 7, 1}, {"a\0\0\0", 4})};
}

void try_input(std::string_view input) {
  try_file(input);
  if (input.size() >= kUsedBytes)
    try_file(std::string(input).insert(kUsedBytes, sizeof(LlmcHeader) - kUsedBytes, '\0'));
}

}  // namespace ckpt::fuzz
