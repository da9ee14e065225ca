#include "tools/python/native/ranks.h"

#include <nanobind/stl/filesystem.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/vector.h>

#include <algorithm>
#include <optional>

#include "format/run/commit.h"
#include "tools/python/native/memory.h"
#include "verify/save.h"

namespace ckpt::python {
namespace {

std::string text_of_bytes(const nb::bytes& bytes) { return {bytes.c_str(), bytes.size()}; }

nb::bytes reduced(PythonRanks& ranks, const nb::bytes& mine, nb::handle combine) {
  std::string message = text_of_bytes(mine);
  const auto in_python = [&](const std::string& lower, const std::string& upper) {
    const GilHeld held;
    return text_of_bytes(
        nb::cast<nb::bytes>(combine(nb::bytes(lower.data(), lower.size()), nb::bytes(upper.data(), upper.size()))));
  };
  message = without_gil([&](const Work&) { return all_reduce(ranks, std::move(message), in_python); });
  return nb::bytes(message.data(), message.size());
}

// From a ckpt.Error.
Error error_from(nb::handle raised) {
  const auto text = [&](const char* name) {
    const nb::object value = raised.attr(name);
    if (value.is_none()) return std::string();
    return text_of_bytes(nb::cast<nb::bytes>(value.attr("encode")("utf-8", "backslashreplace")));
  };
  Error error{Code::IoError, text("message"), text("name"), text("field"), std::nullopt, text("path")};
  if (!raised.attr("offset").is_none()) error.offset = nb::cast<std::uint64_t>(raised.attr("offset"));
  if (!raised.attr("rank").is_none()) error.rank = nb::cast<unsigned>(raised.attr("rank"));
#define CKPT_CODE(name, fault) Code::name,
  for (const Code code : {CKPT_CODES(CKPT_CODE)}) {
    if (code_name(code) == text("code")) error.code = code;
  }
#undef CKPT_CODE
  return error;
}

void agree_on(PythonRanks& ranks, nb::handle error) {
  const Status mine = error.is_none() ? Status() : Failure(error_from(error));
  without_gil([&](const Work&) { return agree(ranks, mine); });
}

Result<Shard> shard_of(PythonRanks& ranks, Sharding& sharding, const std::shared_ptr<PythonMemory>& memory,
                       const Path& destination = {}) {
  if (ranks.size() == 1 && memory->is_whole()) return Shard(source_of(memory));
  const auto read = [memory](std::size_t box, std::uint64_t start, auto out) { return memory->read(box, start, out); };
  return sharding.shard(ranks, memory->catalog(), memory->boxes(), read, stripe_bytes_for(destination));
}

PythonShard planned(PythonRanks& ranks, const Memory& memory, const Path& destination) {
  return {without_gil([&](const Work&) { return shard_of(ranks, ranks.sharding(), memory.held, destination); }),
          memory.held};
}

nb::object save_shard(PythonRanks& ranks, const PythonShard& mine, const Path& path, bool allow_unhealthy) {
  const std::optional<Error> unhealthy = without_gil([&](const Work& work) {
    return save_checkpoint(any_file_system(), path, mine.shard, allow_unhealthy, work, ranks);
  });
  return unhealthy ? nb::object(to_python_text(unhealthy->message)) : nb::none();
}

std::vector<std::string> digests_of(PythonRanks& ranks, const Memory& memory) {
  Sharding once;  // the schedule of the saves stays
  const std::vector<Digest> digests = without_gil([&](const Work& work) {
    return shard_of(ranks, once, memory.held).and_then([&](const Shard& shard) {
      return field_digests(shard, work, ranks);
    });
  });
  std::vector<std::string> texts(digests.size());
  std::ranges::transform(digests, texts.begin(), digest_text);
  return texts;
}

}  // namespace

// The bytes are copied, since an interrupted transport may use its buffers after this has returned.
Status PythonRanks::transfer(std::span<const Message> sends, std::span<const Message> receives) {
  const GilHeld held;
  // What a signal's handler has raised on this rank waits until the others have heard of the failure.
  std::optional<nb::python_error> raised;
  if (PyErr_Occurred() != nullptr) raised.emplace();
  Status carried;
  try {
    nb::list out, in;
    for (const Message& send : sends)
      out.append(nb::make_tuple(send.peer, nb::bytearray(send.bytes.data(), send.bytes.size())));
    for (const Message& receive : receives)
      in.append(nb::make_tuple(receive.peer, nb::bytearray(receive.bytes.data(), receive.bytes.size())));
    const auto lost = nb::cast<std::string>(carry_(out, in, channel_));
    if (!lost.empty()) carried = fail(Code::IoError, "{}", lost);
    for (std::size_t index = 0; carried && index < receives.size(); ++index) {
      const auto bytes = nb::cast<nb::bytearray>(in[index][1]);
      std::copy_n(static_cast<const std::byte*>(bytes.data()), bytes.size(), receives[index].bytes.data());
    }
  } catch (nb::python_error& error) {
    carried = fail(Code::IoError, "the ranks have lost each other: {}", nb::repr(error.value()).c_str());
    if (channel_ == 0) raised.emplace(std::move(error));  // a signal's handler has raised it
  }
  if (raised) raised->restore();
  return carried;
}

void bind_ranks(nb::module_& module) {
  nb::class_<Memory>(module, "Memory")
      .def("__init__", [](Memory* self, nb::handle manifest, const nb::list& boxes, nb::handle owners) {
        new (self) Memory{std::make_shared<PythonMemory>(manifest, boxes, owners)};
      });
  const nb::class_<PythonShard> opaque(module, "Shard");
  nb::class_<PythonRanks>(module, "Ranks")
      .def(nb::init<unsigned, unsigned, const nb::object&>())
      .def("all_reduce", reduced)
      .def("agree", agree_on, nb::arg().none())
      .def("shard", planned)
      .def("save", save_shard)
      .def("digests", digests_of);
}

}  // namespace ckpt::python
