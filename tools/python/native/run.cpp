// The writer of a run folder. ckpt/_native.pyi describes each function.
#include <nanobind/stl/filesystem.h>
#include <nanobind/stl/optional.h>
#include <nanobind/stl/pair.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/vector.h>

#include "tools/python/native/bridge.h"
#include "tools/python/native/checkpoint.h"
#include "tools/python/native/memory.h"
#include "tools/python/native/ranks.h"
#include "verify/handle.h"

namespace ckpt::python {
namespace {

using Milliseconds = std::chrono::milliseconds;

// No call waits for a save for longer than it is told to. Python does the waiting, so that signals' handlers and other
// threads can use the run meanwhile. The members that a job changes are guarded by the handle.
class Folder {
 public:
  Folder(PythonRanks& ranks, const Path& path, const SavePolicy& policy, const std::optional<Path>& mirror) {
    const auto on_event = [this](const Event& event) { note(event); };
    std::unique_ptr<RunManager> run = without_gil([&](const Work& work) {
      return RunManager::open(any_file_system(), path, on_event, ranks, mirror.value_or(""), work);
    });
    run->set_policy(policy);
    handle_.emplace(std::move(run));
  }

  ~Folder() { close(); }

  std::optional<Checkpoint> survey(nb::handle step) {
    const std::optional<Wanted> wanted = wanted_of(step);
    const std::shared_ptr<Survey> found =
        use([&](RunManager& run, const Work& work) -> Result<std::shared_ptr<Survey>> {
          return survey_ = std::make_shared<Survey>(CKPT_TRY(run.survey(work, wanted)));
        });
    if (!found->chosen) return std::nullopt;
    return Checkpoint{{found, found->chosen->reader.get()}};
  }

  void resume() {
    use([&](RunManager& run, const Work& work) -> Status {
      const std::shared_ptr<Survey> survey = std::move(survey_);
      if (!survey) return fail(Code::BadUsage, "the run has changed since its step was chosen.");
      return run.resume(*survey, work);
    });
  }

  bool start(const PythonShard& mine, double stalled_seconds) {
    return use([&](RunManager& run, const Work&) -> Result<bool> {
      if (run.busy()) return false;
      survey_.reset();
      saving_ = mine.memory;
      return run.start(mine.shard, stalled_seconds).map([](const auto&) { return true; });
    });
  }

  bool released(unsigned milliseconds) {
    return ask([&](RunManager& run) { return run.release_within(Milliseconds(milliseconds)); }).value_or(true);
  }

  void cancel() {
    std::ignore = ask([&](RunManager& run) {
      const std::shared_ptr<PythonMemory> memory = saving_.lock();
      if (memory && !run.release_within(Milliseconds(0))) memory->cancel();
      return run.release_within(BackgroundSaver::kForever);
    });
  }

  bool collect(unsigned milliseconds) {
    return use([&](RunManager& run, const Work&) -> Result<bool> {
      CKPT_TRY(run.collect(Milliseconds(milliseconds)));
      return !run.busy();
    });
  }

  bool has_ended() {
    return use([](RunManager& run, const Work&) { return run.busy() ? run.has_ended() : true; });
  }

  void log(const std::string& line) {
    use([&](RunManager& run, const Work&) {
      run.folder().log(line);
      return Status();
    });
  }

  bool due(std::uint64_t step, bool insists) {
    return use([&](RunManager& run, const Work&) { return run.due(step, insists); });
  }

  bool settle() {
    return use([](RunManager& run, const Work&) {
      const Interruptible never({});  // a signal's handler could not use the run meanwhile
      return run.busy() ? false : run.settle().map([](const auto&) { return true; });
    });
  }

  // Ctrl-C ends the wait, and is raised.
  void await_mirror() {
    use([](RunManager& run, const Work&) {
      run.await_mirror();
      const GilHeld held;
      return PyErr_Occurred() != nullptr ? fail(Code::Cancelled, "") : Status();
    });
  }

  void end(bool stopped, const std::string& failure) {
    std::ignore = ask([&](RunManager& run) {
      run.end(stopped, failure);
      return true;
    });
  }

  std::vector<std::pair<std::string, bool>> events() {
    const std::lock_guard lock(mutex_);
    return std::exchange(events_, {});
  }

  void close() {
    const GilReleased released;
    handle_->close();
  }

 private:
  template <class Job>
  typename std::invoke_result_t<Job, RunManager&, Work>::value_type use(const Job& job) {
    return without_gil([&](const Work& work) { return handle_->use([&](RunManager& run) { return job(run, work); }); });
  }

  // A closed run has no answer, and reads no tensor any more.
  template <class Question>
  Result<bool> ask(const Question& question) {
    const GilReleased released;
    return handle_->use([&](RunManager& run) -> Result<bool> { return question(run); });
  }

  void note(const Event& event) {
    const std::lock_guard lock(mutex_);
    events_.emplace_back(event.json(), event.is_warning());
  }

  std::mutex mutex_;
  std::vector<std::pair<std::string, bool>> events_;
  std::shared_ptr<Survey> survey_;
  std::weak_ptr<PythonMemory> saving_;  // of the last save
  std::optional<RunHandle> handle_;
};

SavePolicy policy(std::uint64_t keep, std::uint64_t keep_every, std::uint64_t keep_best, const std::string& best,
                  bool maximize, const std::string& interval, std::optional<std::uint64_t> spare_bytes) {
  SavePolicy made = or_raise(make_policy({keep, keep_every, keep_best, best, maximize}, interval));
  made.spare_bytes = spare_bytes;
  return made;
}

}  // namespace

void bind_run(nb::module_& module) {
  const nb::class_<SavePolicy> opaque(module, "Policy");
  module.def("policy", policy, nb::arg(), nb::arg(), nb::arg(), nb::arg(), nb::arg(), nb::arg(), nb::arg().none());
  nb::class_<Folder>(module, "Folder")
      .def(nb::init<PythonRanks&, const Path&, const SavePolicy&, const std::optional<Path>&>(), nb::arg(), nb::arg(),
           nb::arg(), nb::arg().none(), nb::keep_alive<1, 2>())
      .def("survey", &Folder::survey, nb::arg().none())
      .def("resume", &Folder::resume)
      .def("start", &Folder::start)
      .def("released", &Folder::released)
      .def("cancel", &Folder::cancel)
      .def("collect", &Folder::collect)
      .def("has_ended", &Folder::has_ended)
      .def("log", &Folder::log)
      .def("due", &Folder::due)
      .def("settle", &Folder::settle)
      .def("await_mirror", &Folder::await_mirror)
      .def("end", &Folder::end)
      .def("events", &Folder::events)
      .def("close", &Folder::close);
}

}  // namespace ckpt::python
