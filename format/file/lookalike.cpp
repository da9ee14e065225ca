#include "format/file/lookalike.h"

#include <algorithm>
#include <boost/algorithm/string/predicate.hpp>

namespace ckpt {

Failure not_a_checkpoint(std::string_view start) {
  if (start.empty()) {
    return fail(Code::EmptyFile, "the file is empty: its save or download wrote nothing. Use another copy.");
  }
  if (start.starts_with("version https://git-lfs")) {
    return fail(Code::LfsPointer, "this is a Git LFS pointer, not the checkpoint. Fetch that with `git lfs pull`.");
  }
  const std::string_view text = start.substr(std::min(start.find_first_not_of(" \t\r\n\xef\xbb\xbf"), start.size()));
  if (text.starts_with('<') && (boost::icontains(text, "<!doctype html") || boost::icontains(text, "<html"))) {
    return fail(Code::HtmlPage,
                "this is an HTML page, not a checkpoint: the download gave a web page, such as a login or an error.");
  }
  if (start.find_first_not_of('\0') == std::string_view::npos) {
    return fail(Code::UnknownFormat, "the file starts with nothing but zeros, as after a power cut. Use another copy.");
  }
  return fail(Code::UnknownFormat,
              "this is not a checkpoint in a known format, or its first bytes are damaged: it starts with \"{}\".",
              start.substr(0, 16));
}

}  // namespace ckpt
