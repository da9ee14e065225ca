#include "tests/support/files.h"

#include <cstdlib>
#include <fstream>
#include <sstream>
#include <stdexcept>

namespace ckpt::testing {

std::filesystem::path shared_path(std::string_view relative) {
  const char* named = std::getenv("CKPT_SHARED");
  return std::filesystem::path(named != nullptr ? named : CKPT_SOURCE_DIR "/../shared") / relative;
}

bool shared_missing() { return std::getenv("CI") == nullptr && !std::filesystem::exists(shared_path("data")); }

std::string read_file(const std::filesystem::path& path) {
  std::ifstream in(path, std::ios::binary);
  if (!in) throw std::runtime_error("cannot read " + path.string());
  std::ostringstream bytes;
  bytes << in.rdbuf();
  return bytes.str();
}

void write_file(const std::filesystem::path& path, std::string_view bytes) {
  if (!(std::ofstream(path, std::ios::binary) << bytes)) throw std::runtime_error("cannot write " + path.string());
}

Scratch::Scratch() {
  std::string pattern = std::filesystem::temp_directory_path() / "ckpt-test-XXXXXX";
  if (mkdtemp(pattern.data()) == nullptr) throw std::runtime_error("cannot make " + pattern);
  path_ = pattern;
}

Scratch::~Scratch() {
  std::error_code ignored;
  std::filesystem::remove_all(path_, ignored);
}

}  // namespace ckpt::testing
