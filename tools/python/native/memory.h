// The tensors that Python gives to be saved.
#pragma once

#include <atomic>
#include <memory>

#include "format/run/shard.h"
#include "tools/python/native/bridge.h"

namespace ckpt::python {

// From a storage's number, a kind of field, an origin and a size, which are the first four items of `described`.
[[nodiscard]] Box box_from(const Catalog& catalog, nb::handle described, std::string_view path = "");

// A manifest, and the boxes of it that this rank has. ckpt/_native.pyi describes them.
class PythonMemory {
 public:
  PythonMemory(nb::handle manifest, const nb::list& boxes, nb::handle owners);
  PythonMemory(const PythonMemory&) = delete;
  ~PythonMemory();

  [[nodiscard]] const std::shared_ptr<const Catalog>& catalog() const { return catalog_; }
  [[nodiscard]] const std::vector<Held>& boxes() const { return boxes_; }
  // Whether each field is one box.
  [[nodiscard]] bool is_whole() const;
  [[nodiscard]] Status read(std::size_t box, std::uint64_t start, std::span<std::byte> out) const;

  // From now on every read fails.
  void cancel() { cancelled_ = true; }

 private:
  struct Provider {
    const std::byte* address = nullptr;
    nb::handle function;
    std::uint64_t bytes = 0;
    std::uint64_t window_bytes = 0;  // if the function copies from a device
  };
  // Bytes that have come from a device, in memory that `owner` keeps.
  struct Window {
    std::shared_ptr<void> owner;
    const std::byte* address;
  };

  [[nodiscard]] Status call(std::size_t box, const std::function<void()>& python) const;
  [[nodiscard]] Result<Window> fetch(std::size_t box, std::uint64_t index) const;

  std::shared_ptr<const Catalog> catalog_;
  std::vector<Held> boxes_;
  std::vector<Provider> providers_;  // by box
  nb::object owners_;
  Cache<std::pair<std::size_t, std::uint64_t>, Window> windows_{8};
  std::atomic<bool> cancelled_ = false;
};

// The fields that are whole boxes of it. A read of any other fails.
[[nodiscard]] std::unique_ptr<Source> source_of(std::shared_ptr<const PythonMemory> memory);

// ckpt._native.Memory. A save may keep what it holds for longer.
struct Memory {
  std::shared_ptr<PythonMemory> held;
};

// ckpt._native.Shard.
struct PythonShard {
  Shard shard;
  std::shared_ptr<PythonMemory> memory;
};

}  // namespace ckpt::python
