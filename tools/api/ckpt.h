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

// Memory that only the program can reach, such as a GPU's. `buffer` is the pointer that it gave, which the library
// never follows, and `offset` is in bytes. An exception from either function fails the save or the load.
struct Device {
  // For a save. Several threads call it at once.
  std::function<void(const void* buffer, std::uint64_t offset, std::span<std::byte> out)> read;
  // For a load. Only the thread that loads calls it.
  std::function<void(void* buffer, std::uint64_t offset, std::span<const std::byte> in)> write;
};

// A view of the program's own row-major memory, which a save reads and a load fills.
struct Tensor {
  // The block of a tensor that this rank holds. With one axis, it is a range of the flattened tensor.
  struct Box {
    std::vector<std::uint64_t> origin, size;
  };

  // A further tensor that the optimizer keeps for a weight, such as "master" or "momentum_buffer". The two slots
  // "exp_avg" and "exp_avg_sq" are the moments, for a program that has them in 16 bits or elsewhere than the weight.
  struct Slot {
    std::string name;
    DType dtype = DType::f32;
    std::optional<std::vector<std::uint64_t>> shape;  // by default the weight's
    void* data = nullptr;
    std::optional<Box> box;  // by default all of it
    Device device;           // by default the host's memory
  };

  std::string name;
  DType dtype = DType::f32;
  std::vector<std::uint64_t> shape;  // of the whole tensor
  void* data = nullptr;
  float* first_moment = nullptr;  // AdamW's, of the same shape: both or neither
  float* second_moment = nullptr;
  std::uint64_t* step = nullptr;     // the updates that this tensor has had, if the program counts them
  bool is_buffer = false;            // not a weight: it may hold infinity, and NaN that it has always held
  std::vector<std::string> aliases;  // further names of a tied weight
  std::optional<Box> box;            // these two are those of the three pointers above
  Device device;
  std::vector<Slot> slots;
};

// What an optimizer has besides its tensors.
struct OptimizerSettings {
  struct Group {
    Value::Map options;                // under PyTorch's names, such as "lr" and "betas"
    std::vector<std::string> weights;  // by name
    bool operator==(const Group&) const = default;
  };

  std::string name = "optimizer";
  std::string class_name;  // such as "AdamW"; empty if it is unknown
  std::vector<Group> groups;
  bool operator==(const OptimizerSettings&) const = default;
};

// The processes of a job. With several, all make the same calls in the same order, and a failure is thrown on each.
struct Communicator {
  struct Message {
    unsigned peer;
    std::span<std::byte> bytes;
  };

  unsigned rank = 0, size = 1;
  // Starts all sends and receives, and returns once they are done, or throws. Between two ranks, the sends of a channel
  // meet its receives in order, and have their sizes. Channel 0 is used by the calling thread, and channel 1 by the
  // thread of Run::start_save() at the same time.
  std::function<void(int channel, std::span<const Message> sends, std::span<const Message> receives)> exchange;
};

// Told of what fails no call, but must not go unnoticed: that a step was passed over or is marked unhealthy, or that a
// save was tried again. It may be called on the thread that saves. Without one, the line goes to standard error.
using OnWarning = std::function<void(const std::string& message)>;

struct SaveOptions {
  bool allow_unhealthy = false;  // whether an unhealthy state may replace a healthy file
  std::vector<OptimizerSettings> optimizers;
  std::optional<std::uint64_t> step;  // of the training as a whole
  Communicator ranks;
};

// On return the file is durable. It replaces an older one whole, or not at all. Returns why the state is unhealthy, if
// it is; in place of a healthy file, such a state is refused.
std::optional<Error> save(const std::filesystem::path& path, std::span<const Tensor> tensors,
                          const Value& metadata = {}, const SaveOptions& options = {});

// Fills the tensors by name and returns the metadata. The path is a checkpoint, or a run folder for its newest usable
// step. Damage or a mismatch is found before anything is changed. A tensor without moments takes the weight alone.
Value load(const std::filesystem::path& path, std::span<const Tensor> tensors, const OnWarning& on_warning = {});

// The same but faster, for memory whose contents need not survive: damage is found while the tensors are
// filled, and after that exception they hold anything. A mismatch is still found first.
Value load_in_one_pass(const std::filesystem::path& path, std::span<const Tensor> tensors,
                       const OnWarning& on_warning = {});

// A tensor as a checkpoint has it.
struct StoredTensor {
  struct Slot {
    std::string name;
    DType dtype;
    std::vector<std::uint64_t> shape;
  };

  std::string name;
  DType dtype;
  std::vector<std::uint64_t> shape;
  std::optional<std::uint64_t> step;
  bool is_buffer;
  std::vector<std::string> aliases;
  std::vector<Slot> slots;  // the moments are "exp_avg" and "exp_avg_sq"
};

struct OpenSettings {
  std::optional<std::uint64_t> step;     // of a run folder, in place of its newest usable one
  bool best = false;                     // or else its step with the best score
  std::vector<std::string> param_names;  // the weights of a PyTorch optimizer, in the order of its positions
  OnWarning on_warning;
  Communicator ranks;
};

struct LoadOptions {
  bool one_pass = false;            // as load_in_one_pass()
  bool partial = false;             // whether the checkpoint may have tensors that are not asked for
  bool cast = false;                // whether floats are converted to the dtypes that are asked for
  bool assume_model_order = false;  // whether state that PyTorch stored by position is taken to be in the model's order
};

// A checkpoint in any format that ckpt reads, or a run folder's step. Opening a file reads no tensor.
class Checkpoint {
 public:
  explicit Checkpoint(const std::filesystem::path& path, const OpenSettings& settings = {});
  Checkpoint(Checkpoint&&) noexcept;
  Checkpoint& operator=(Checkpoint&&) noexcept;
  ~Checkpoint();

  // As `ckpt inspect` names it, such as "ckpt" or "safetensors".
  [[nodiscard]] std::string format() const;
  [[nodiscard]] std::optional<std::uint64_t> step() const;
  [[nodiscard]] const Value& metadata() const;
  // Quantised weights are shown, and loaded, as f32.
  [[nodiscard]] std::vector<StoredTensor> tensors() const;
  [[nodiscard]] std::vector<OptimizerSettings> optimizers() const;
  // The side files, such as "config.json", and the contents of one.
  [[nodiscard]] std::vector<std::string> attachments() const;
  [[nodiscard]] std::string attachment(const std::string& name) const;

  // As ckpt::load().
  void load(std::span<const Tensor> tensors, const LoadOptions& options = {});

 private:
  struct Impl;
  std::unique_ptr<Impl> impl_;
};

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
  std::filesystem::path mirror;              // a second folder or s3:// prefix, which gets each step in the background
  std::optional<std::uint64_t> save_buffer;  // the most bytes that start_save() uses for copies
  Communicator ranks;
};

// A folder of steps that survives a kill or a power cut at any instant. It holds the folder's lock while it lives, and
// keeps to that folder if it is renamed. Any thread may use it. In a forked child, every call that would touch the
// folder throws.
class Run {
 public:
  struct Resumed {
    std::uint64_t step;
    Value metadata;
    std::vector<Error> skipped;  // why newer steps were moved to aside/
    std::vector<OptimizerSettings> optimizers;
  };

  // Keeps the newest `keep` healthy steps, or all with 0.
  explicit Run(const std::filesystem::path& folder, std::uint64_t keep = 0, const OnWarning& on_warning = {});
  Run(const std::filesystem::path& folder, const RunSettings& settings);
  Run(Run&&) noexcept;
  Run& operator=(Run&&) noexcept;
  ~Run();

  // Loads the newest usable step, or returns nothing in a new folder. Call it before the first save. It refuses
  // to drop a stored slot, an element, or a tensor's step that is not the run's.
  // Given a step, it goes back to that one, and the later steps move to a new folder under aside/.
  std::optional<Resumed> resume(std::span<const Tensor> tensors, std::optional<std::uint64_t> step = std::nullopt);

  // Adds a line to log.jsonl.
  void log(std::uint64_t step, const Value::Map& values);

  // Whether the step is to be saved: by `save_every` or `keep_every`, or on a request to stop.
  [[nodiscard]] bool due(std::uint64_t step);
  // Whether any rank has had a signal of `stop_on`, or has called request_stop().
  [[nodiscard]] bool stop_requested() const;
  // One rank may call this alone, and from a signal's handler.
  void request_stop();

  // On return the step is durable. Returns why it is marked unhealthy, if it is: a resume passes over such a step.
  std::optional<Error> save(std::uint64_t step, std::span<const Tensor> tensors, const Value& metadata = {},
                            const std::vector<OptimizerSettings>& optimizers = {});

  // The same on another thread. Until release() has returned, the tensors may be read but not changed or freed.
  // A failure is thrown by the next save or wait(), so end with wait(): the destructor can only note it in the folder.
  // The news that the step is unhealthy is a warning of the next call, and start_save() and wait() return it too.
  std::optional<Error> start_save(std::uint64_t step, std::span<const Tensor> tensors, const Value& metadata = {},
                                  const std::vector<OptimizerSettings>& optimizers = {});
  void release();
  std::optional<Error> wait();

 private:
  struct Impl;
  std::unique_ptr<Impl> impl_;
};

}  // namespace ckpt
