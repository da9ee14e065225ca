#include "format/foreign/llmc.h"

#include "format/foreign/llmc_header.h"
#include "format/io/files.h"
#include "format/layout/checked.h"

namespace ckpt {
namespace {

// Fields that follow each other in a file without padding.
class PackedSource final : public Source {
 public:
  PackedSource(std::shared_ptr<const Catalog> catalog, std::unique_ptr<File> file, std::vector<std::uint64_t> offsets)
      : Source(std::move(catalog), file->path()), file_(std::move(file)), offsets_(std::move(offsets)) {}

  [[nodiscard]] std::string_view format() const override { return "llmc"; }
  [[nodiscard]] Status read(const Piece& piece, std::span<std::byte> out) const override {
    return read_exact(*file_, offsets_[piece.field] + piece.start, out);
  }

 private:
  std::unique_ptr<File> file_;
  std::vector<std::uint64_t> offsets_;
};

Result<Manifest> manifest_of(const LlmcHeader& header) {
  const std::uint64_t version = header[1];
  if (version != 3 && version != 5) {
    return fail(Code::Unsupported, "this llm.c model has version {}; versions 3 and 5 can be read.", version);
  }
  const std::uint64_t context = header[2], vocab = header[3], layers = header[4], heads = header[5], c = header[6],
                      padded = header[7];
  if (padded < vocab) return fail(Code::MalformedFile, "the llm.c header's padded vocabulary is below its vocabulary.");
  const std::initializer_list<std::pair<const char*, Shape>> tensors = {{"wte", {padded, c}},
                                                                        {"wpe", {context, c}},
                                                                        {"ln1w", {layers, c}},
                                                                        {"ln1b", {layers, c}},
                                                                        {"qkvw", {layers, 3 * c, c}},
                                                                        {"qkvb", {layers, 3 * c}},
                                                                        {"attprojw", {layers, c, c}},
                                                                        {"attprojb", {layers, c}},
                                                                        {"ln2w", {layers, c}},
                                                                        {"ln2b", {layers, c}},
                                                                        {"fcw", {layers, 4 * c, c}},
                                                                        {"fcb", {layers, 4 * c}},
                                                                        {"fcprojw", {layers, c, 4 * c}},
                                                                        {"fcprojb", {layers, c}},
                                                                        {"lnfw", {c}},
                                                                        {"lnfb", {c}}};
  Manifest manifest;
  for (const auto& [name, shape] : tensors) {
    manifest.plan.push_back({.name = name, .dtype = version == 3 ? DType::f32 : DType::bf16, .shape = shape});
  }
  manifest.metadata = Value::Map{{"max_seq_len", context}, {"vocab_size", vocab}, {"num_layers", layers},
                                 {"num_heads", heads},     {"channels", c},       {"padded_vocab_size", padded}};
  return manifest;
}

}  // namespace

Result<std::unique_ptr<Source>> open_llmc_model(std::unique_ptr<File> file) {
  LlmcHeader header;
  CKPT_TRY(read_exact(*file, 0, std::as_writable_bytes(std::span(header))));
  std::shared_ptr<const Catalog> catalog = CKPT_TRY(manifest_of(header).and_then(Catalog::make));
  std::vector<std::uint64_t> offsets;
  Size end = sizeof header;
  for (const Field& field : catalog->layout().fields()) {
    offsets.push_back(end.saturated());
    end = end + field.bytes;
  }
  const std::uint64_t size = CKPT_TRY(file->size());
  if (size != end.saturated()) {
    const bool cut = size < end.saturated();
    return fail(cut ? Code::Truncated : Code::TrailingBytes,
                "the llm.c model is {}: it has {} bytes, and its header needs {}.", cut ? "truncated" : "too long",
                with_commas(size), with_commas(end.saturated()));
  }
  return std::make_unique<PackedSource>(std::move(catalog), std::move(file), std::move(offsets));
}

}  // namespace ckpt
