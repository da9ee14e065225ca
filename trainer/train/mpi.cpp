#include "trainer/train/mpi.h"

#include <algorithm>
#include <array>
#include <cstdlib>

#ifdef CKPT_WITH_MPI
#include <dlfcn.h>
#define OMPI_SKIP_MPICXX
#include <mpi.h>

#include <chrono>
#include <exception>
#include <mutex>
#include <thread>
#endif

namespace ckpt {
namespace {

unsigned count_in_environment(const char* name) {
  const char* const text = std::getenv(name);
  return std::max<std::uint64_t>(1, parse_count(text != nullptr ? text : "").value_or(1));
}

constexpr const char* kSizeVariable = "OMPI_COMM_WORLD_SIZE";

struct Launcher {
  const char* name;
  const char* size_variable;
};

// From the innermost outwards, since one may run under another. A batch script has SLURM_NTASKS, but is one process.
constexpr auto kOtherLaunchers = std::to_array<Launcher>({{"MVAPICH's launcher", "MV2_COMM_WORLD_SIZE"},
                                                          {"MPICH's mpiexec, or srun,", "PMI_SIZE"},
                                                          {"srun", "SLURM_STEP_NUM_TASKS"}});

// Each would train alone, and all but the first would find the folder locked.
Failure not_joined(const std::string& who_started, const char* size_variable) {
  return fail(Code::BadUsage,
              "{}, but ckpt joins only the ranks of Open MPI's mpirun. Start it with that, under Slurm too. If each "
              "process is meant to train on its own, with an --out of its own, set {}=1 for it.",
              who_started, size_variable);
}

Status check_alone() {
  if (std::getenv(kSizeVariable) != nullptr) return {};
  for (const auto& [name, variable] : kOtherLaunchers) {
    if (std::getenv(variable) == nullptr) continue;
    const unsigned count = count_in_environment(variable);
    return count > 1 ? not_joined(say("{} has started {} ranks", name, count), variable) : Status();
  }
  // Some launchers tell a process only its own number.
  for (const char* variable : {"PMIX_RANK", "PMI_RANK", "SLURM_PROCID"}) {
    const char* const text = std::getenv(variable);
    if (text == nullptr || parse_count(text).value_or(0) == 0) continue;
    return not_joined(say("srun or another launcher has started this as rank {} ({})", text, variable), "PMI_SIZE");
  }
  return {};
}

#ifdef CKPT_WITH_MPI

// Open MPI has kept this name, and what it stands for, since version 3.
constexpr const char* kLibrary = "libmpi.so.40";

constexpr const char* kTimeoutVariable = "CKPT_TIMEOUT";
constexpr std::uint64_t kTimeoutSeconds = 1800;

// The library, which the two channels call in turns. Neither ever blocks in it.
class Mpi {
 public:
  Mpi(void* library, std::chrono::seconds timeout) : library_(library), timeout_(timeout) {
    int provided = 0;
    find<decltype(MPI_Init_thread)>("MPI_Init_thread")(nullptr, nullptr, MPI_THREAD_SERIALIZED, &provided);
    find<decltype(MPI_Comm_rank)>("MPI_Comm_rank")(world_, &rank_);
    find<decltype(MPI_Comm_size)>("MPI_Comm_size")(world_, &size_);
  }
  Mpi(const Mpi&) = delete;

  // A rank that exits without finalising makes mpirun end the others.
  ~Mpi() {
    if (std::uncaught_exceptions() == 0 && connected_) find<decltype(MPI_Finalize)>("MPI_Finalize")();
  }

  [[nodiscard]] unsigned rank() const { return rank_; }
  [[nodiscard]] unsigned size() const { return size_; }

  // Between its looks it sleeps for `pause`. MPI's default for most errors is to end the job.
  Status transfer(std::span<const Ranks::Message> sends, std::span<const Ranks::Message> receives, int tag,
                  std::chrono::microseconds pause) {
    using Clock = std::chrono::steady_clock;
    std::vector<MPI_Request> requests;
    std::unique_lock lock(mutex_);
    CKPT_TRY(connected_);
    start(receive_, receives, tag, requests);
    start(send_, sends, tag, requests);
    Clock::duration waited{};
    for (Clock::time_point last = Clock::now(); connected_;) {
      int done = 0;
      const int code = test_all_(static_cast<int>(requests.size()), requests.data(), &done, MPI_STATUSES_IGNORE);
      if (code == MPI_SUCCESS && done != 0) break;
      // The time for which the whole job was suspended does not count.
      const Clock::time_point now = Clock::now();
      waited += std::min<Clock::duration>(now - std::exchange(last, now), std::chrono::seconds(1));
      if (code != MPI_SUCCESS) connected_ = fail(Code::IoError, "the ranks have lost each other: MPI error {}.", code);
      if (waited > timeout_) connected_ = timed_out((receives.empty() ? sends : receives).front().peer);
      lock.unlock();
      pause.count() != 0 ? std::this_thread::sleep_for(pause) : std::this_thread::yield();
      lock.lock();
    }
    return connected_;
  }

 private:
  [[nodiscard]] Failure timed_out(unsigned peer) const {
    return fail(Code::IoError, "the ranks have lost each other: rank {} has waited {} s ({}) for rank {} or others.",
                rank_, timeout_.count(), kTimeoutVariable, peer);
  }

  template <class Symbol>
  Symbol* find(const char* name) const {
    return reinterpret_cast<Symbol*>(dlsym(library_, name));
  }

  template <class Call>
  void start(Call call, std::span<const Ranks::Message> messages, int tag, std::vector<MPI_Request>& requests) {
    constexpr std::size_t kMostBytes = 1 << 30;  // MPI counts in an int
    for (const Ranks::Message& message : messages) {
      for (std::size_t done = 0; done < message.bytes.size(); done += kMostBytes) {
        call(message.bytes.data() + done, static_cast<int>(std::min(kMostBytes, message.bytes.size() - done)), byte_,
             static_cast<int>(message.peer), tag, world_, &requests.emplace_back());
      }
    }
  }

  void* library_;
  std::chrono::seconds timeout_;
  MPI_Comm world_ = find<ompi_communicator_t>("ompi_mpi_comm_world");
  MPI_Datatype byte_ = find<ompi_datatype_t>("ompi_mpi_byte");
  decltype(MPI_Isend)* send_ = find<decltype(MPI_Isend)>("MPI_Isend");
  decltype(MPI_Irecv)* receive_ = find<decltype(MPI_Irecv)>("MPI_Irecv");
  decltype(MPI_Testall)* test_all_ = find<decltype(MPI_Testall)>("MPI_Testall");
  int rank_ = 0, size_ = 1;
  std::mutex mutex_;
  Status connected_;  // after a failure nobody calls the library, which might still use buffers that are gone
};

// The channel of training spins, as MPI's own waits do. That of saves sleeps, and leaves the cores to training.
class MpiRanks final : public Ranks {
 public:
  explicit MpiRanks(const std::shared_ptr<Mpi>& mpi, bool for_saves = false)
      : mpi_(mpi), background_(for_saves ? nullptr : std::make_unique<MpiRanks>(mpi, true)) {}

  [[nodiscard]] unsigned rank() const override { return mpi_->rank(); }
  [[nodiscard]] unsigned size() const override { return mpi_->size(); }
  [[nodiscard]] Ranks& background() override { return background_ ? *background_ : *this; }

 private:
  Status transfer(std::span<const Message> sends, std::span<const Message> receives) override {
    return mpi_->transfer(sends, receives, background_ ? 0 : 1, std::chrono::microseconds(background_ ? 0 : 100));
  }

  std::shared_ptr<Mpi> mpi_;
  std::unique_ptr<MpiRanks> background_;
};

Result<std::unique_ptr<Ranks>> connect() {
  const char* const given = std::getenv(kTimeoutVariable);
  const std::uint64_t seconds = given != nullptr ? parse_count(given).value_or(0) : kTimeoutSeconds;
  if (seconds == 0)
    return fail(Code::BadUsage, "{} is a whole number of seconds, unlike \"{}\".", kTimeoutVariable, given);
  void* const library = dlopen(kLibrary, RTLD_NOW | RTLD_GLOBAL);  // its plug-ins look for its symbols
  if (library == nullptr) return fail(Code::NotFound, "Open MPI cannot be loaded: {}.", dlerror());
  const std::chrono::seconds timeout(std::min<std::uint64_t>(seconds, INT32_MAX));
  auto ranks = std::make_unique<MpiRanks>(std::make_shared<Mpi>(library, timeout));
  if (ranks->size() == count_in_environment(kSizeVariable)) return ranks;
  return fail(Code::BadUsage,
              "mpirun has started {} ranks, but {} has joined {}: the two are of different installations of Open MPI. "
              "Use the mpirun that belongs to the library.",
              count_in_environment(kSizeVariable), kLibrary, ranks->size());
}

#else

Result<std::unique_ptr<Ranks>> connect() {
  return fail(Code::BadUsage,
              "mpirun has started several ranks, but this ckpt was built without Open MPI. Install libopenmpi-dev, and "
              "build it again with -DCKPT_MPI=ON.");
}

#endif

}  // namespace

Result<std::unique_ptr<Ranks>> join_ranks() {
  if (count_in_environment(kSizeVariable) > 1) return connect();
  CKPT_TRY(check_alone());
  return std::make_unique<Ranks>();
}

std::string mpi_support() {
#ifdef CKPT_WITH_MPI
  const bool found = dlopen(kLibrary, RTLD_LAZY) != nullptr;
  return fmt::format("Open MPI, through {}{}", kLibrary, found ? "" : ", which was not found here");
#else
  return "not in this build";
#endif
}

unsigned ranks_on_this_machine() { return count_in_environment("OMPI_COMM_WORLD_LOCAL_SIZE"); }

}  // namespace ckpt
