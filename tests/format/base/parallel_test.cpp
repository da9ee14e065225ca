#include "format/base/parallel.h"

#include <doctest/doctest.h>

#include <algorithm>
#include <vector>

namespace ckpt::testing {
namespace {

TEST_CASE("every task runs once, and a thread takes them in runs") {
  for (const std::uint64_t count : {0, 1, 7, 1000}) {
    std::vector<unsigned> calls(count), workers(count);
    CHECK(parallel_for(count, {.threads = 3, .run = 16}, [&](std::uint64_t index, unsigned worker) {
      ++calls[index];
      workers[index] = worker;
      return Status();
    }));
    CHECK(std::ranges::count(calls, 1) == count);
    for (std::uint64_t index = 0; count == 1000 && index < 800; ++index)
      CHECK(workers[index] == workers[index / 16 * 16]);
  }
}

TEST_CASE("the first failure is returned, although a later run has failed before it") {
  std::atomic<bool> later_has_failed = false;
  const Status status = parallel_for(1000, {.threads = 2, .run = 16}, [&](std::uint64_t index, unsigned) -> Status {
    if (index == 0) later_has_failed.wait(false);
    if (index == 16) {
      later_has_failed = true;
      later_has_failed.notify_all();
    }
    return index == 15 || index == 16 ? fail(Code::IoError, "{}", index) : Status();
  });
  REQUIRE_FALSE(status);
  CHECK(status.error().message == "15");
}

}  // namespace
}  // namespace ckpt::testing
