#include "format/foreign/model/side_files.h"

#include "format/io/files.h"

namespace ckpt {

Result<SideFiles> read_side_files(const Source& source) {
  SideFiles files;
  for (const char* name : {"chat_template.jinja", "config.json", "generation_config.json", "special_tokens_map.json",
                           "tokenizer.bin", "tokenizer.json", "tokenizer_config.json"}) {
    const std::optional<std::size_t> field = source.catalog().find(name);
    if (!field) continue;
    const std::uint64_t bytes = source.catalog().field(*field).bytes;
    if (bytes > kMaxSideFileBytes) {
      return at(source.path(),
                fail(Code::FileTooLarge, "its {} is past the limit of {}.", name, human_bytes(kMaxSideFileBytes)));
    }
    CKPT_TRY(read_range(source, *field, 0, writable_bytes_of(files[name] = std::string(bytes, '\0'))));
  }
  return files;
}

}  // namespace ckpt
