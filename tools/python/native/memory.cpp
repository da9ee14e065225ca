#include "tools/python/native/memory.h"

#include <algorithm>
#include <cstring>

#include "format/layout/checked.h"
#include "tools/python/native/convert.h"

namespace ckpt::python {
namespace {

bool is_whole_field(const Catalog& catalog, const Box& box) {
  return Size::product(box.size).saturated() == catalog.field(box.field).elements;
}

class PythonSource final : public Source {
 public:
  explicit PythonSource(std::shared_ptr<const PythonMemory> memory)
      : Source(memory->catalog(), ""), memory_(std::move(memory)), boxes_(catalog().layout().fields().size()) {
    for (std::size_t box = 0; box < memory_->boxes().size(); ++box) {
      if (is_whole_field(catalog(), memory_->boxes()[box])) boxes_[memory_->boxes()[box].field] = box;
    }
  }

  [[nodiscard]] std::string_view format() const override { return "memory"; }
  [[nodiscard]] Status read(const Piece& piece, std::span<std::byte> out) const override {
    if (const std::optional<std::size_t>& box = boxes_[piece.field]) return memory_->read(*box, piece.start, out);
    return Failure(catalog().about_field(piece.field, fail(Code::MissingShard, "this rank has only a shard of {}.",
                                                           catalog().field_title(piece.field))));
  }

 private:
  std::shared_ptr<const PythonMemory> memory_;
  std::vector<std::optional<std::size_t>> boxes_;  // by field
};

}  // namespace

Box box_from(const Catalog& catalog, nb::handle described, std::string_view path) {
  const std::string& name = catalog.plan().at(nb::cast<std::size_t>(described[0])).name;
  Box box{or_raise(at(path, catalog.find_field(name, static_cast<FieldKind>(nb::cast<int>(described[1])))))};
  for (const nb::handle number : described[2]) box.origin.push_back(nb::cast<std::uint64_t>(number));
  for (const nb::handle number : described[3]) box.size.push_back(nb::cast<std::uint64_t>(number));
  return box;
}

PythonMemory::PythonMemory(nb::handle manifest, const nb::list& boxes, nb::handle owners)
    : catalog_(or_raise(Catalog::make(manifest_from(manifest)))), owners_(nb::make_tuple(boxes, owners)) {
  for (const nb::handle described : boxes) {
    const Held& box =
        boxes_.emplace_back(Held{box_from(*catalog_, described), static_cast<Replicas>(nb::cast<int>(described[4]))});
    const nb::object given = described[5];
    Provider& provider = providers_.emplace_back();
    provider.bytes = (Size::product(box.size) * dtype_width(catalog_->field(box.field).dtype)).saturated();
    if (!nb::isinstance<nb::int_>(given[0])) {
      provider.function = nb::object(given[0]);
      provider.window_bytes = nb::cast<std::uint64_t>(given[1]);
    } else if (nb::cast<std::uint64_t>(given[1]) == provider.bytes) {
      provider.address = address_of(given[0]);
    } else {
      throw nb::value_error("a buffer does not have its box's size");
    }
  }
}

// A background save lets go of it on a thread without the GIL.
PythonMemory::~PythonMemory() {
  const GilHeld held;
  owners_.reset();
}

bool PythonMemory::is_whole() const {
  std::vector<bool> whole(catalog_->layout().fields().size());
  for (const Held& box : boxes_) whole[box.field] = whole[box.field] || is_whole_field(*catalog_, box);
  return std::ranges::count(whole, false) == 0;
}

Status PythonMemory::call(std::size_t box, const std::function<void()>& python) const {
  const GilHeld held;
  try {
    python();
  } catch (nb::python_error& error) {
    // On the calling thread, a signal's handler may have run inside the function.
    if (!error.matches(PyExc_Exception)) {
      error.restore();
      return fail(Code::Cancelled, "stopped by a signal.");
    }
    const std::size_t field = boxes_[box].field;
    return Failure(catalog_->about_field(field, fail(Code::InvalidValue, "{} could not be read: {}",
                                                     catalog_->field_title(field), nb::repr(error.value()).c_str())));
  }
  return {};
}

Result<PythonMemory::Window> PythonMemory::fetch(std::size_t box, std::uint64_t index) const {
  const Provider& provider = providers_[box];
  const std::uint64_t start = index * provider.window_bytes;
  Window window{};
  CKPT_TRY(call(box, [&] {
    nb::object staged = provider.function(start, std::min(provider.window_bytes, provider.bytes - start));
    window.address = address_of(staged.attr("data_ptr")());
    window.owner = {staged.release().ptr(), [](PyObject* object) {
                      const GilHeld held;
                      Py_DECREF(object);
                    }};
  }));
  return window;
}

Status PythonMemory::read(std::size_t box, std::uint64_t start, std::span<std::byte> out) const {
  if (cancelled_) return fail(Code::Cancelled, "the save was interrupted.");
  const Provider& provider = providers_[box];
  if (!provider.function.is_valid()) {
    std::memcpy(out.data(), provider.address + start, out.size());
    return {};
  }
  if (provider.window_bytes == 0) {
    return call(box, [&] {
      provider.function(start, nb::steal(PyMemoryView_FromMemory(reinterpret_cast<char*>(out.data()),
                                                                 static_cast<Py_ssize_t>(out.size()), PyBUF_WRITE)));
    });
  }
  // A small tensor is read once, and must not push out the windows that other threads are still in.
  const bool kept = out.size() < provider.bytes;
  return for_each_unit(provider.window_bytes, start, out, [&](std::uint64_t index, std::uint64_t skip, auto part) {
    const auto make = [&] { return fetch(box, index); };
    const auto copy = [&](const Window& window) { std::memcpy(part.data(), window.address + skip, part.size()); };
    return kept ? windows_.get({box, index}, make).map([&](const auto& window) { copy(*window); }) : make().map(copy);
  });
}

std::unique_ptr<Source> source_of(std::shared_ptr<const PythonMemory> memory) {
  return std::make_unique<PythonSource>(std::move(memory));
}

}  // namespace ckpt::python
