// The program's memory for one field of a checkpoint.
#pragma once

#include "format/view/boxes.h"
#include "tools/api/ckpt.h"

namespace ckpt {

// A tensor's own memory, as a slot without a name.
[[nodiscard]] Tensor::Slot own_memory(const Tensor& tensor);

// A tensor's slots, each with its shape, and among them the moments that it gives as pointers.
[[nodiscard]] Result<std::vector<Tensor::Slot>> slots_of(const Tensor& tensor);

struct FieldMemory {
  Box box;
  DType dtype;  // the memory's, which need not be the field's
  void* data;
  Device device;

  // Fails unless the slot's box lies within the field, and its memory can be read, or else written.
  [[nodiscard]] static Result<FieldMemory> bind(const Catalog& catalog, std::size_t field, const Tensor::Slot& slot,
                                                bool to_save);

  [[nodiscard]] std::uint64_t elements() const;
  // The bytes of the box from `start` on, in the field's dtype.
  [[nodiscard]] Status read(const Catalog& catalog, std::uint64_t start, std::span<std::byte> out) const;
  // Takes the box's elements from `first` on, in the field's dtype.
  [[nodiscard]] Status write(const Catalog& catalog, std::uint64_t first, std::span<const std::byte> bytes) const;
};

}  // namespace ckpt
