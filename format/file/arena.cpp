#include "format/file/arena.h"

#include <sys/mman.h>

namespace ckpt {

Result<Arena> Arena::allocate(std::uint64_t bytes) {
  Arena arena;
  if (bytes == 0) return arena;
  void* memory = mmap(nullptr, bytes, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
  if (memory == MAP_FAILED) return fail(Code::OutOfMemory, "the system refused {} of memory.", human_bytes(bytes));
  madvise(memory, bytes, MADV_HUGEPAGE);  // only advice
  arena.memory_ = {static_cast<std::byte*>(memory), Unmap{bytes}};
  return arena;
}

void Arena::Unmap::operator()(std::byte* memory) const { munmap(memory, bytes); }

}  // namespace ckpt
