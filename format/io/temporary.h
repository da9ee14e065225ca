// The names under which files and folders are made before they get their own: "NAME.<16 hex digits>.tmp", beside NAME.
// A temporary is locked for as long as its writer lives, so one that is not locked was left by a kill.
#pragma once

#include <functional>
#include <optional>
#include <string_view>

#include "format/io/file_system.h"

namespace ckpt {

// 16 digits.
[[nodiscard]] std::string random_hex();

// One that no other writer will choose.
[[nodiscard]] Path temporary_path(const Path& destination);

// NAME, if this is the name of a temporary.
[[nodiscard]] std::optional<std::string_view> destination_of(std::string_view name);

struct Temporary {
  Path path;
  std::unique_ptr<Lock> lock;  // null on a file system without locks
};

// Calls `make` to make a file or a folder under a new name, and locks it. Errors name the destination.
[[nodiscard]] Result<Temporary> make_temporary(FileSystem& fs, const Path& destination,
                                               const std::function<Status(const Path&)>& make);

// Removes what killed writers of this destination have left, as far as it can. Those of live writers stay.
void remove_abandoned(FileSystem& fs, const Path& destination);

}  // namespace ckpt
