// Files for tests: the reference data, scratch folders, and whole files as strings.
#pragma once

#include <filesystem>
#include <string>
#include <string_view>

namespace ckpt::testing {

// A path under the reference data, which lies in `shared/` beside the checkout unless CKPT_SHARED names it.
std::filesystem::path shared_path(std::string_view relative);

// For `* doctest::skip(shared_missing())`. Never true in CI, where missing data must fail the test.
bool shared_missing();

std::string read_file(const std::filesystem::path& path);
void write_file(const std::filesystem::path& path, std::string_view bytes);

// A new, empty folder that is removed with this object.
class Scratch {
 public:
  Scratch();
  ~Scratch();
  Scratch(const Scratch&) = delete;
  Scratch& operator=(const Scratch&) = delete;

  [[nodiscard]] std::filesystem::path operator/(std::string_view name) const { return path_ / name; }
  [[nodiscard]] const std::filesystem::path& path() const { return path_; }

 private:
  std::filesystem::path path_;
};

}  // namespace ckpt::testing
