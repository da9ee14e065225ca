// Verified checkpoints for a program that owns its buffers. Installed as <ckpt/ckpt.h>; docs/library.md is the manual.
// Every function throws ckpt::Exception when it fails.
#pragma once

#include <cstdint>
#include <filesystem>
#include <functional>
#include <memory>
#include <optional>
#include <span>
#include <stdexcept>
#include <string>
#include <vector>

#include "format/base/error.h"
#include "format/base/value.h"
#include "format/layout/dtype.h"

namespace ckpt {

class Exception : public std::runtime_error {
 public:
  explicit Exception(Error error) : std::runtime_error(describe(error)), error_(std::move(error)) {}
  [[nodiscard]] const Error& error() const { return error_; }

 private:
  Error error_;
};

// A view of the program's own row-major memory, which a save reads and a load fills.
struct Tensor {
  std::string name;
  DType dtype = DType::f32;
  std::vector<std::uint64_t> shape;
  void* data = nullptr;
  float* first_moment = nullptr;  // AdamW's, of the same shape: both or neither
  float* second_moment = nullptr;
  std::uint64_t* step = nullptr;     // the updates that this tensor has had, if the program counts them
  bool is_buffer = false;            // not a weight: it may hold infinity, and NaN that it has always held
  std::vector<std::string> aliases;  // further names of a tied weight
};

// Told of what fails no call, but must not go unnoticed: that a step was passed over or is marked unhealthy, or that a
// save was tried again. It may be called on the thread that saves. Without one, the line goes to standard error.
using OnWarning = std::function<void(const std::string& message)>;

struct SaveOptions {
  bool allow_unhealthy = false;  // whether an unhealthy state may replace a healthy file
};

// On return the file is durable. It replaces an older one whole, or not at all. Returns why the state is unhealthy, if
// it is; in place of a healthy file, such a state is refused.
std::optional<Error> save(const std::filesystem::path& path, std::span<const Tensor> tensors,
                          const Value& metadata = {}, const SaveOptions& options = {});

// Fills the tensors by name and returns the metadata. The path is a checkpoint, or a run folder for its newest usable
// step. Damage or a mismatch is found before anything is changed. A tensor without moments takes the weight alone.
Value load(const std::filesystem::path& path, std::span<const Tensor> tensors, const OnWarning& on_warning = {});

// The same in about half the time, for memory whose contents need not survive: damage is found while the tensors are
// filled, and after that exception they hold anything. A mismatch is still found first.
Value load_in_one_pass(const std::filesystem::path& path, std::span<const Tensor> tensors,
                       const OnWarning& on_warning = {});

// When a run saves, what it keeps, and who hears of it.
struct RunSettings {
  std::uint64_t keep = 0;        // the newest healthy steps; 0 keeps all, and the next two add to it
  std::uint64_t keep_every = 0;  // the steps that are multiples of this
  std::uint64_t keep_best = 0;   // the steps with the best scores
  std::string best;              // the number in the log that is a step's score
  bool maximize = false;
  std::string save_every;    // for due(): a number of steps, or a time such as "90s", "10m" or "1.5h"
  std::vector<int> stop_on;  // the signals that are a request to stop, such as SIGTERM
  OnWarning on_warning;
  // Given each line of events.jsonl as a map. It may be called on the thread that saves, and must not use the run.
  std::function<void(const Value& event)> on_event;
  std::filesystem::path mirror;  // a second folder or s3:// prefix, which gets each step in the background
};

// A folder of steps that survives a kill or a power cut at any instant. It holds the folder's lock while it lives, and
// keeps to that folder if it is renamed. Any thread may use it. In a forked child, every call but the destructor
// throws.
class Run {
 public:
  struct Resumed {
    std::uint64_t step;
    Value metadata;
    std::vector<Error> skipped;  // why newer steps were moved to aside/
  };

  // Keeps the newest `keep` healthy steps, or all with 0.
  explicit Run(const std::filesystem::path& folder, std::uint64_t keep = 0, const OnWarning& on_warning = {});
  Run(const std::filesystem::path& folder, const RunSettings& settings);
  Run(Run&&) noexcept;
  Run& operator=(Run&&) noexcept;
  ~Run();

  // Loads the newest usable step, or returns nothing in a new folder. Call it before the first save.
  // Given a step, it goes back to that one, and the later steps move to a new folder under aside/.
  std::optional<Resumed> resume(std::span<const Tensor> tensors, std::optional<std::uint64_t> step = std::nullopt);

  // Adds a line to log.jsonl.
  void log(std::uint64_t step, const Value::Map& values);

  // Whether the step is to be saved: by `save_every` or `keep_every`, or on a request to stop.
  [[nodiscard]] bool due(std::uint64_t step);
  [[nodiscard]] bool stop_requested() const;

  // On return the step is durable. Returns why it is marked unhealthy, if it is: a resume passes over such a step.
  std::optional<Error> save(std::uint64_t step, std::span<const Tensor> tensors, const Value& metadata = {});

  // The same on another thread. Until release() has returned, the tensors may be read but not changed or freed.
  // A failure is thrown by the next save or wait(), so end with wait(): the destructor can only note it in the folder.
  // The news that the step is unhealthy is a warning of the next call, and start_save() and wait() return it too.
  std::optional<Error> start_save(std::uint64_t step, std::span<const Tensor> tensors, const Value& metadata = {});
  void release();
  std::optional<Error> wait();

 private:
  struct Impl;
  std::unique_ptr<Impl> impl_;
};

}  // namespace ckpt
