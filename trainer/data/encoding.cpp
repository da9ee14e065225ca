#include "trainer/data/encoding.h"

#include <limits>

#include "format/foreign/llmc/header.h"
#include "format/io/files.h"
#include "format/io/memory.h"
#include "format/run/ownership.h"

namespace ckpt {
namespace {

std::uint64_t token_width(const Vocabulary& vocabulary) { return vocabulary.size() <= 1 << 16 ? 2 : 4; }

void pack(std::span<const std::int32_t> tokens, std::uint64_t width, std::string& out) {
  out.resize(out.size() + tokens.size() * width);
  auto* next = reinterpret_cast<unsigned char*>(out.data() + out.size() - tokens.size() * width);
  for (const std::int32_t token : tokens) {
    width == 2 ? boost::endian::store_little_u16(next, token) : boost::endian::store_little_u32(next, token);
    next += width;
  }
}

Status encode_files(FileSystem& fs, const Dataset& text, const Vocabulary& vocabulary, bool marks_files,
                    const Work& work, const TokenSink& take) {
  const std::uint64_t room = available_memory() / 2;
  for (const TokenShard& file : text.shards) {
    if (file.tokens > room) {
      return at(file.path.native(),
                fail(Code::OutOfMemory, "a text of {} is too large to encode in the {} that is available. Split it.",
                     human_bytes(file.tokens), human_bytes(2 * room)));
    }
    const std::string contents = CKPT_TRY(read_whole(fs, file.path, room));
    if (marks_files) CKPT_TRY(take(std::span(vocabulary.stops()).first(1)));
    CKPT_TRY(at(file.path.native(), vocabulary.encode(contents, work, take)));
  }
  return {};
}

Status check_replaceable(FileSystem& fs, const Path& path) {
  const Entry entry = CKPT_TRY(fs.entry(path));
  if (entry == Entry::none) return {};
  if (entry == Entry::file) {
    const std::unique_ptr<File> file = CKPT_TRY(fs.open(path, Access::read));
    const std::string start = CKPT_TRY(read_start(*file, sizeof(LlmcHeader)));
    if (start.empty() || llmc_magic(start) == kLlmcShardMagic || llmc_magic(start) == kLlmcWideShardMagic) return {};
  }
  return at(path.native(), fail(Code::AlreadyExists, "this exists and is not a token shard. Choose another name."));
}

class ShardWriter {
 public:
  static Result<ShardWriter> create(FileSystem& fs, const Path& path, std::uint64_t width) {
    CKPT_TRY(check_replaceable(fs, path));
    CKPT_TRY(make_folders(fs, folder_of(path)));
    CKPT_TRY(prepare_destination(fs, path));
    PendingFile file = CKPT_TRY(PendingFile::create(fs, path));
    return ShardWriter(std::move(file), width);
  }

  [[nodiscard]] std::uint64_t tokens() const { return tokens_; }

  Status append(std::span<const std::int32_t> tokens) {
    if (tokens_ + tokens.size() > std::numeric_limits<std::int32_t>::max()) {
      return fail(Code::FileTooLarge, "a shard holds fewer than 2^31 tokens. Make several, each from fewer files.");
    }
    std::string packed;
    pack(tokens, width_, packed);
    const std::uint64_t offset = sizeof(LlmcHeader) + std::exchange(tokens_, tokens_ + tokens.size()) * width_;
    return write_all(file_.file(), offset, bytes_of(packed));
  }

  Status commit() {
    LlmcHeader header{};
    header[0] = width_ == 2 ? kLlmcShardMagic : kLlmcWideShardMagic;
    header[1] = width_ == 2 ? kShardVersion : kWideShardVersion;
    header[2] = tokens_;
    CKPT_TRY(write_all(file_.file(), 0, std::as_bytes(std::span(header))));
    return file_.commit();
  }

 private:
  ShardWriter(PendingFile file, std::uint64_t width) : file_(std::move(file)), width_(width) {}

  PendingFile file_;
  std::uint64_t width_;
  std::uint64_t tokens_ = 0;
};

}  // namespace

Result<Dataset> encode_dataset(FileSystem& fs, Dataset data, const Vocabulary& vocabulary, const Work& work) {
  if (!data.is_text() || !vocabulary.merges_bytes()) return data;
  const std::uint64_t width = token_width(vocabulary);
  const auto packed = std::make_shared<std::string>();
  CKPT_TRY(encode_files(fs, data, vocabulary, false, work, [&](std::span<const std::int32_t> tokens) {
    pack(tokens, width, *packed);
    return Status();
  }));
  Path name = data.shards.front().path;
  if (data.shards.size() > 1) name += say(" and {} more", data.shards.size() - 1);
  return Dataset{{{name, 0, width, packed->size() / width, packed}}};
}

Result<std::uint64_t> write_shards(FileSystem& fs, const Dataset& text, const Vocabulary& vocabulary,
                                   const ShardRequest& request, const Work& work) {
  if (!text.is_text()) {
    return at(text.shards.front().path.native(), fail(Code::BadData, "this is a token shard already."));
  }
  if (request.marks_files && vocabulary.stops().empty()) {
    return fail(Code::BadUsage, "the tokenizer has no end of text. Name its folder, whose other files may say.");
  }
  ShardWriter out = CKPT_TRY(ShardWriter::create(fs, request.out, token_width(vocabulary)));
  std::optional<ShardWriter> val;
  if (!request.val.empty()) val.emplace(CKPT_TRY(ShardWriter::create(fs, request.val, token_width(vocabulary))));
  CKPT_TRY(encode_files(fs, text, vocabulary, request.marks_files, work, [&](std::span<const std::int32_t> tokens) {
    const std::size_t for_val = val ? std::min<std::uint64_t>(tokens.size(), request.val_tokens - val->tokens()) : 0;
    const Status written = for_val > 0 ? val->append(tokens.first(for_val)) : Status();
    return written ? out.append(tokens.subspan(for_val)) : written;
  }));
  if (val && out.tokens() == 0) {
    return fail(Code::BadData, "the text has only {} tokens, so --val-tokens leaves none to train on.",
                with_commas(val->tokens()));
  }
  if (val) CKPT_TRY(val->commit());
  CKPT_TRY(out.commit());
  return out.tokens();
}

}  // namespace ckpt
