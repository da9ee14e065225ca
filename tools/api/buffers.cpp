#include "tools/api/buffers.h"

#include <algorithm>
#include <set>

#include "format/layout/checked.h"
#include "format/layout/floats.h"
#include "format/optimizer/table.h"
#include "format/view/cast.h"
#include "tools/api/caller.h"

namespace ckpt {

Tensor::Slot own_memory(const Tensor& tensor) {
  return {"", tensor.dtype, tensor.shape, tensor.data, tensor.box, tensor.device};
}

Result<std::vector<Tensor::Slot>> slots_of(const Tensor& tensor) {
  const auto refuse = [&](const char* why) {
    return about(tensor.name, fail(Code::BadUsage, "{} {}.", tensor.name, why));
  };
  if ((tensor.first_moment == nullptr) != (tensor.second_moment == nullptr))
    return refuse("needs both moments or neither");
  std::vector<Tensor::Slot> slots;
  if (tensor.first_moment != nullptr) {
    slots = {{kFirstMomentKey, DType::f32, {}, tensor.first_moment, tensor.box, tensor.device},
             {kSecondMomentKey, DType::f32, {}, tensor.second_moment, tensor.box, tensor.device}};
  }
  slots.insert(slots.end(), tensor.slots.begin(), tensor.slots.end());
  if (tensor.is_buffer && !slots.empty()) return refuse("is a buffer, and so can have no moments and no slots");
  std::set<std::string> names;
  for (Tensor::Slot& slot : slots) {
    if (slot.name.empty() || !names.insert(slot.name).second) return refuse("has a slot without a name of its own");
    slot.shape = slot.shape.value_or(tensor.shape);
  }
  return slots;
}

Result<FieldMemory> FieldMemory::bind(const Catalog& catalog, std::size_t field, const Tensor::Slot& slot,
                                      bool to_save) {
  const Box box = slot.box ? Box{field, slot.box->origin, slot.box->size} : whole_box(catalog, field);
  CKPT_TRY(check_box(catalog, box));
  FieldMemory memory{box, slot.dtype, slot.data, slot.device};
  const Device& device = slot.device;
  const bool on_device = device.read || device.write;
  const bool usable = !on_device ? slot.data != nullptr : to_save ? bool(device.read) : bool(device.write);
  if (usable || memory.elements() == 0) return memory;
  const char* lacking = !on_device ? "no data" : to_save ? "a device without `read`" : "a device without `write`";
  return Failure(catalog.about_field(field, fail(Code::BadUsage, "{} has {}.", catalog.field_title(field), lacking)));
}

std::uint64_t FieldMemory::elements() const { return Size::product(box.size).saturated(); }

// In a save only moments have another dtype than their field, which is f32.
Status FieldMemory::read(const Catalog& catalog, std::uint64_t start, std::span<std::byte> out) const {
  const auto fetch = [&](std::uint64_t offset, std::span<std::byte> to) -> Status {
    if (!device.read) {
      std::copy_n(static_cast<const std::byte*>(data) + offset, to.size(), to.data());
      return {};
    }
    const Status status =
        guarded(say("reading {}", catalog.field_title(box.field)), [&] { device.read(data, offset, to); });
    return status ? status : Failure(catalog.about_field(box.field, Failure(status.error())));
  };
  if (dtype == catalog.field(box.field).dtype) return fetch(start, out);
  std::vector<float> wide(out.size() / sizeof(float));
  std::vector<std::byte> narrow(wide.size() * dtype_width(dtype));
  CKPT_TRY(fetch(start / sizeof(float) * dtype_width(dtype), narrow));
  to_f32(dtype, narrow, wide);
  std::ranges::copy(std::as_bytes(std::span(wide)), out.begin());
  return {};
}

Status FieldMemory::write(const Catalog& catalog, std::uint64_t first, std::span<const std::byte> bytes) const {
  std::vector<std::byte> converted;
  if (const DType stored = catalog.field(box.field).dtype; stored != dtype) {
    const std::uint64_t count = bytes.size() / dtype_width(stored);
    const View view = constant_view({reinterpret_cast<const char*>(bytes.data()), bytes.size()}, stored, {count});
    converted.resize(count * dtype_width(dtype));
    CKPT_TRY(cast(view, dtype, catalog.storage_of(box.field).name).read(0, converted));
    bytes = converted;
  }
  const std::uint64_t offset = first * dtype_width(dtype);
  if (!device.write) {
    std::ranges::copy(bytes, static_cast<std::byte*>(data) + offset);
    return {};
  }
  const Status status =
      guarded(say("writing {}", catalog.field_title(box.field)), [&] { device.write(data, offset, bytes); });
  return status ? status : Failure(catalog.about_field(box.field, Failure(status.error())));
}

}  // namespace ckpt
