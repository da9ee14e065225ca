// Reading and writing one checkpoint. ckpt/_native.pyi describes each function.
#include "tools/python/native/checkpoint.h"

#include <nanobind/stl/filesystem.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/vector.h>

#include "format/file/pairing.h"
#include "format/foreign/common/contents.h"
#include "format/foreign/torch/adopt.h"
#include "format/foreign/torch/adopt_again.h"
#include "format/open.h"
#include "format/optimizer/records.h"
#include "format/optimizer/table.h"
#include "format/view/blocks.h"
#include "tools/convert/restyle.h"
#include "tools/convert/select.h"
#include "tools/python/native/bridge.h"
#include "tools/python/native/convert.h"
#include "tools/python/native/memory.h"
#include "tools/python/native/ranks.h"
#include "verify/evidence.h"
#include "verify/health.h"
#include "verify/validate.h"

namespace ckpt::python {
namespace {

nb::tuple open(const Path& path, bool verify, nb::handle step, PythonRanks* ranks) {
  const std::optional<Wanted> wanted = wanted_of(step);
  std::vector<std::string> skipped;
  const auto on_skip = [&](const Skipped& one) { skipped.push_back(one.text()); };
  Checkpoint opened{without_gil([&](const Work& work) {
    const OpenOptions options{.check = check_health, .work = work, .on_skip = on_skip, .wanted = wanted};
    if (ranks != nullptr) return open_together(*ranks, any_file_system(), path, options, verify);
    return (verify ? open_verified : open_source)(any_file_system(), path, options);
  })};
  return nb::make_tuple(std::move(opened), skipped);
}

void read(const Checkpoint& self, const nb::list& described) {
  std::vector<BoxTarget> targets;
  for (const nb::handle one : described) {
    targets.push_back({box_from(self.source->catalog(), one, self.source->path()), nb::cast<std::uint64_t>(one[4]),
                       std::span(address_of(one[5]), nb::cast<std::size_t>(one[6]))});
  }
  without_gil([&](const Work& work) { return read_boxes(*self.source, targets, work); });
}

void verify_some(const Checkpoint& self, const nb::list& described) {
  std::vector<Box> boxes;
  for (const nb::handle one : described) boxes.push_back(box_from(self.source->catalog(), one, self.source->path()));
  without_gil([&](const Work& work) { return verify_boxes(*self.source, boxes, work); });
}

void verify_rest(const Checkpoint& self) {
  without_gil([&](const Work& work) {
    return self.source->check_index().and_then([&] { return Examination{self.source->check_rest(work)}.verdict(); });
  });
}

std::vector<std::string> optimizer_pairings(const Checkpoint& self) {
  const Catalog& catalog = self.source->catalog();
  std::vector<std::string> pairings;
  for (const Value* record : optimizer_records(catalog.manifest())) {
    const auto* paired = record != nullptr ? record->as<Value::Tagged>() : nullptr;
    const bool has_names = paired != nullptr && paired->tag == "optimizer";
    pairings.emplace_back(pairing_name(has_names           ? pairing_of(catalog, paired->items)
                                       : record != nullptr ? Pairing::unpaired
                                                           : Pairing::none));
  }
  return pairings;
}

// It keeps the original alive. Without a source, it is the original.
Checkpoint derived(const Checkpoint& original, std::unique_ptr<Source> source) {
  if (!source) return original;
  return {{source.release(), [kept = original.source](const Source* made) { delete made; }}};
}

Checkpoint with_state_dicts(const Checkpoint& self) {
  return derived(self, or_raise(foreign::with_state_dicts(*self.source)));
}

Checkpoint as_torch_tree(const Checkpoint& self) {
  const bool guessed = std::ranges::any_of(doubts_of(*self.source), &Doubt::any);
  return derived(
      self, or_raise(foreign::as_torch_tree(*self.source, guessed ? foreign::Names::guessed : foreign::Names::known)));
}

Checkpoint translated(const Checkpoint& self, const nb::dict& shapes) {
  Shapes wanted;
  for (const auto& [name, shape] : shapes) {
    Shape& axes = wanted[nb::cast<std::string>(name)];
    for (const nb::handle axis : shape) axes.push_back(nb::cast<std::uint64_t>(axis));
  }
  const bool own = has_own_conventions(origin_of(self.source->catalog().manifest()));
  const Checkpoint from = own ? self : derived(self, or_raise(only_weights(*self.source, "", Keep::description)));
  std::unique_ptr<Source> source = translate(*from.source, wanted);
  return source ? derived(from, std::move(source)) : derived(self, or_raise(dequantized(*self.source)));
}

Shape decoded_shape(const Checkpoint& self, std::size_t index) {
  const Storage& storage = self.source->catalog().plan().at(index);
  return or_raise(at(self.source->path(), dequantize(storage, {DType::u8, storage.shape, {}}))).shape;
}

nb::tuple module_of(const Checkpoint& self, const std::string& name) {
  const FoundModule found = or_raise(at(self.source->path(), find_module(self.source->catalog(), name)));
  return nb::make_tuple(found.name, value_to(found.state_dict), found.prefix);
}

std::vector<std::string> object_names(const Checkpoint& self) {
  std::vector<std::string> names;
  for (const foreign::Module& object : foreign::modules_of(self.source->catalog()).objects)
    names.push_back(object.name);
  return names;
}

std::vector<std::string> omitted_names(const Checkpoint& self) {
  std::vector<std::string> names;
  for (const Omitted& omitted : self.source->catalog().manifest().omitted) {
    std::ranges::copy(names_of(omitted), std::back_inserter(names));
  }
  return names;
}

std::vector<std::size_t> model_storages(const Checkpoint& self) {
  const foreign::Contents contents = foreign::contents_of(self.source->catalog());
  return origin_of(self.source->catalog().manifest()) <= Origin::tree ? contents.weights : contents.model;
}

nb::tuple adopt_tree(const Memory& scalars) {
  const foreign::AdoptedTree tree = or_raise(foreign::adopt_tree(any_file_system(), source_of(scalars.held)));
  nb::list fields;
  for (const Field& field : tree.source->catalog().layout().fields()) {
    fields.append(nb::make_tuple(field.storage, static_cast<int>(field.kind), tree.origins[fields.size()]));
  }
  return nb::make_tuple(manifest_to(tree.source->catalog().manifest()), fields);
}

std::string digest(const Checkpoint& self, std::size_t storage) {
  std::ignore = self.source->catalog().plan().at(storage);
  return digest_text(without_gil([&](const Work& work) { return field_digest(*self.source, storage, work); }));
}

std::vector<std::string> validate(const Path& path) {
  std::vector<std::string> reports;
  without_gil([&](const Work& work) {
    return validate_path(any_file_system(), path, {.check = check_health, .work = work},
                         [&](const Report& report) { reports.push_back(report_json(report)); });
  });
  return reports;
}

}  // namespace

std::optional<Wanted> wanted_of(nb::handle step) {
  if (step.is_none()) return std::nullopt;
  return nb::isinstance<nb::str>(step) ? Wanted() : Wanted{nb::cast<std::uint64_t>(step)};
}

void bind_checkpoint(nb::module_& module) {
  nb::class_<Checkpoint>(module, "Checkpoint")
      .def_prop_ro("path", [](const Checkpoint& self) { return to_python_text(self.source->path()); })
      .def_prop_ro("format", [](const Checkpoint& self) { return to_python_text(self.source->format()); })
      .def("manifest", [](const Checkpoint& self) { return manifest_to(self.source->catalog().manifest()); })
      .def_prop_ro("pairing", [](const Checkpoint& self) { return std::string(pairing_name(self.source->pairing())); })
      .def_prop_ro(
          "origin",
          [](const Checkpoint& self) { return std::string(origin_name(origin_of(self.source->catalog().manifest()))); })
      .def("with_state_dicts", with_state_dicts)
      .def("optimizer_pairings", optimizer_pairings)
      .def("check_paired", [](const Checkpoint& self) { or_raise(check_paired(*self.source)); })
      .def("model_storages", model_storages)
      .def("object_names", object_names)
      .def("omitted_names", omitted_names)
      .def("module", module_of)
      .def("as_torch_tree", as_torch_tree)
      .def("translated", translated)
      .def("decoded_shape", decoded_shape)
      .def("dequantized", [](const Checkpoint& self) { return derived(self, or_raise(dequantized(*self.source))); })
      .def("verify_rest", verify_rest)
      .def("verify", verify_some)
      .def("read", read)
      .def_prop_ro("identity", [](const Checkpoint& self) { return digest_text(identity_of(*self.source)); })
      .def("digest", digest);
  module.def("open", open, nb::arg(), nb::arg(), nb::arg().none(), nb::arg().none()).def("validate", validate);
  module.def("from_memory", [](const Memory& memory) { return Checkpoint{source_of(memory.held)}; });
  module.def("adopt_tree", adopt_tree);
  module.attr("MODEL_KEYS") = std::vector<std::string>(kUsualKeys.begin() + 1, kUsualKeys.end());
  module.attr("MOMENTS") = nb::make_tuple(kFirstMomentKey, kSecondMomentKey);
  module.def("has_weights_shape", [](const std::string& slot) {
    const SlotKind* kind = find_slot_kind(slot);
    return kind != nullptr && kind->form == SlotKind::Form::weight;
  });
}

}  // namespace ckpt::python
