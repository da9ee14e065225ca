// The writer of a run folder. ckpt/_native.pyi describes each function.
#include <nanobind/stl/filesystem.h>
#include <nanobind/stl/optional.h>
#include <nanobind/stl/pair.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/vector.h>

#include "format/run/background.h"
#include "tools/python/native/bridge.h"
#include "tools/python/native/checkpoint.h"
#include "verify/health.h"

namespace ckpt::python {
namespace {

constexpr std::chrono::milliseconds kTick(20);

class Folder {
 public:
  Folder(const Path& path, std::uint64_t keep, std::optional<std::uint64_t> spare_bytes) {
    const RunOptions options{
        .keep = keep, .check = check_health, .on_event = [this](const Event& event) { note(event); }};
    run_ = without_gil([&](const Work&) { return RunFolder::open(posix_file_system(), path, options); });
    saver_ = std::make_unique<BackgroundSaver>(*run_, spare_bytes, available_threads());
  }
  ~Folder() { close(); }

  std::optional<Checkpoint> survey() {
    check_open();
    survey_ = std::make_shared<Survey>(without_gil([&](const Work& work) { return run_->survey(work); }));
    if (!survey_->chosen) return std::nullopt;
    return Checkpoint{{survey_, survey_->chosen->reader.get()}};
  }

  void resume() {
    check_open();
    if (!survey_) throw nb::value_error("survey() comes before resume()");
    const std::shared_ptr<Survey> survey = std::move(survey_);
    without_gil([&](const Work& work) { return run_->resume(*survey, work); });
  }

  // Ctrl-C cancels the save, and still returns only once nothing reads the tensors.
  void save(nb::handle manifest, const nb::list& providers, nb::handle owners) {
    collect(true);
    std::unique_ptr<PythonSource> owned = PythonSource::make(manifest, providers, owners);
    PythonSource& source = *owned;
    without_gil([&](const Work& work) {
      saver_->start(std::move(owned));
      const std::future<void> released = std::async(std::launch::async, [this] { saver_->release(); });
      Status status;
      while (status && released.wait_for(kTick) != std::future_status::ready) status = work.poll();
      if (!status) source.cancel();
      return status;
    });
  }

  void collect(bool wait) {
    check_open();
    if (!saver_->busy()) return;
    without_gil([&](const Work& work) -> Status {
      std::optional<BackgroundSaver::Outcome> outcome;
      while (!(outcome = saver_->collect(wait ? kTick : std::chrono::milliseconds(0))) && wait) CKPT_TRY(work.poll());
      return outcome ? accept(*outcome) : Status();
    });
  }

  void log(const std::string& line) {
    check_open();
    const nb::gil_scoped_release released;
    run_->log(line);
  }

  std::vector<std::pair<std::string, std::string>> events() {
    const std::lock_guard lock(mutex_);
    return std::exchange(events_, {});
  }

  void close() {
    const nb::gil_scoped_release released;
    if (saver_) std::ignore = saver_->finish();
    saver_.reset();
    survey_.reset();
    run_.reset();
  }

 private:
  void check_open() const {
    if (!run_) throw_error(fail(Code::BadUsage, "the run is closed.").value());
  }

  void note(const Event& event) {
    const std::lock_guard lock(mutex_);
    events_.emplace_back(event.kind, event.message);
  }

  Status accept(const BackgroundSaver::Outcome& outcome) {
    if (outcome.written && outcome.written->unhealthy) {
      note({"unhealthy", outcome.step,
            say("Step {} is saved, but marked unhealthy: ", outcome.step) + describe(*outcome.written->unhealthy)});
    }
    if (outcome.written || outcome.written.error().code == Code::Cancelled) return {};
    return saver_->report(outcome);
  }

  std::mutex mutex_;
  std::vector<std::pair<std::string, std::string>> events_;
  std::unique_ptr<RunFolder> run_;
  std::shared_ptr<Survey> survey_;
  std::unique_ptr<BackgroundSaver> saver_;
};

}  // namespace

void bind_run(nb::module_& module) {
  nb::class_<Folder>(module, "Folder")
      .def(nb::init<const Path&, std::uint64_t, std::optional<std::uint64_t>>(), nb::arg("path"), nb::arg("keep"),
           nb::arg("spare_bytes").none())
      .def("survey", &Folder::survey)
      .def("resume", &Folder::resume)
      .def("save", &Folder::save)
      .def("collect", &Folder::collect)
      .def("log", &Folder::log)
      .def("events", &Folder::events)
      .def("close", &Folder::close);
}

}  // namespace ckpt::python
