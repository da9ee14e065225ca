// Looking at a run folder without its lock. ckpt/_native.pyi describes each function.
#include <nanobind/stl/filesystem.h>
#include <nanobind/stl/pair.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/vector.h>

#include "format/run/inventory.h"
#include "format/run/survey.h"
#include "tools/python/native/bridge.h"
#include "verify/health.h"

namespace ckpt::python {
namespace {

using Commits = std::vector<std::pair<std::uint64_t, std::string>>;

struct Hold {
  std::unique_ptr<Lock> lock;
};

std::string inventory(const Path& folder) {
  return without_gil([&](const Work&) {
    return take_inventory(any_file_system(), folder, Scores::of_every_step).map(inventory_json);
  });
}

Commits commits(const Path& folder) {
  return without_gil([&](const Work&) -> Result<Commits> {
    FileSystem& fs = any_file_system();
    Commits found;
    if (CKPT_TRY(fs.entry(folder)) == Entry::none) return found;
    const Listing listing = CKPT_TRY(list_run(fs, folder));
    for (const StepNames& names : listing.steps) {
      if (names.markers.empty() || listing.rolled_back(names.step)) continue;
      const Result<Marker> marker = read_marker(fs, folder, names);
      if (marker && marker->healthy) found.emplace_back(names.step, digest_text(marker->root));
    }
    return found;
  });
}

bool has_finished(const Path& folder) {
  return without_gil([&](const Work&) { return state_of_run(any_file_system(), folder); }) == RunState::finished;
}

Hold hold(const Path& folder, std::uint64_t step) {
  return {without_gil([&](const Work& work) -> Result<std::unique_ptr<Lock>> {
    FileSystem& fs = any_file_system();
    const Listing listing = CKPT_TRY(list_run(fs, folder));
    const StepNames* names = listing.find(step);
    if (names == nullptr || names->markers.empty()) return fail(Code::NotFound, "step {} has been pruned.", step);
    std::unique_ptr<Lock> lock = CKPT_TRY(hold_step(fs, folder, *names));
    CKPT_TRY(open_usable_step(fs, folder, *names, whole_verifier(check_health, work)));
    return lock;
  })};
}

}  // namespace

void bind_readers(nb::module_& module) {
  nb::class_<Hold>(module, "Hold").def("release", [](Hold& self) { self.lock.reset(); });
  module.def("inventory", inventory).def("commits", commits).def("has_finished", has_finished).def("hold", hold);
  module.def("is_url", is_url);
}

}  // namespace ckpt::python
