#include "trainer/mpi.h"

#include <algorithm>
#include <cstdlib>

#ifdef CKPT_WITH_MPI
#include <dlfcn.h>
#define OMPI_SKIP_MPICXX
#include <mpi.h>

#include <exception>
#endif

namespace ckpt {
namespace {

unsigned count_in_environment(const char* name) {
  const char* const text = std::getenv(name);
  return std::max<std::uint64_t>(1, parse_count(text != nullptr ? text : "").value_or(1));
}

#ifdef CKPT_WITH_MPI

// Open MPI has kept this name, and what it stands for, since version 3.
constexpr const char* kLibrary = "libmpi.so.40";

class MpiRanks final : public Ranks {
 public:
  explicit MpiRanks(void* library) : library_(library) {
    int provided = 0;
    find<decltype(MPI_Init_thread)>("MPI_Init_thread")(nullptr, nullptr, MPI_THREAD_FUNNELED, &provided);
    find<decltype(MPI_Comm_rank)>("MPI_Comm_rank")(world_, &rank_);
    find<decltype(MPI_Comm_size)>("MPI_Comm_size")(world_, &size_);
  }

  // A rank that exits without finalising makes mpirun end the others.
  ~MpiRanks() override {
    if (std::uncaught_exceptions() == 0) find<decltype(MPI_Finalize)>("MPI_Finalize")();
  }

  [[nodiscard]] unsigned rank() const override { return rank_; }
  [[nodiscard]] unsigned size() const override { return size_; }

  // MPI's default for any error is to end the job.
  void exchange(std::span<const Message> sends, std::span<const Message> receives) override {
    requests_.clear();
    start(receive_, receives);
    start(send_, sends);
    wait_all_(static_cast<int>(requests_.size()), requests_.data(), MPI_STATUSES_IGNORE);
  }

 private:
  template <class Symbol>
  Symbol* find(const char* name) const {
    return reinterpret_cast<Symbol*>(dlsym(library_, name));
  }

  template <class Call>
  void start(Call call, std::span<const Message> messages) {
    constexpr std::size_t kMostBytes = 1 << 30;  // MPI counts in an int
    for (const Message& message : messages) {
      for (std::size_t done = 0; done < message.bytes.size(); done += kMostBytes) {
        call(message.bytes.data() + done, static_cast<int>(std::min(kMostBytes, message.bytes.size() - done)), byte_,
             static_cast<int>(message.peer), 0, world_, &requests_.emplace_back());
      }
    }
  }

  void* library_;
  MPI_Comm world_ = find<ompi_communicator_t>("ompi_mpi_comm_world");
  MPI_Datatype byte_ = find<ompi_datatype_t>("ompi_mpi_byte");
  decltype(MPI_Isend)* send_ = find<decltype(MPI_Isend)>("MPI_Isend");
  decltype(MPI_Irecv)* receive_ = find<decltype(MPI_Irecv)>("MPI_Irecv");
  decltype(MPI_Waitall)* wait_all_ = find<decltype(MPI_Waitall)>("MPI_Waitall");
  int rank_ = 0, size_ = 1;
  std::vector<MPI_Request> requests_;
};

Result<std::unique_ptr<Ranks>> connect() {
  void* const library = dlopen(kLibrary, RTLD_NOW | RTLD_GLOBAL);  // its plug-ins look for its symbols
  if (library == nullptr) return fail(Code::NotFound, "Open MPI cannot be loaded: {}.", dlerror());
  return std::make_unique<MpiRanks>(library);
}

#else

Result<std::unique_ptr<Ranks>> connect() {
  return fail(Code::BadUsage, "this ckpt was built without Open MPI. Install libopenmpi-dev, and build it again.");
}

#endif

}  // namespace

Result<std::unique_ptr<Ranks>> join_ranks() {
  if (count_in_environment("OMPI_COMM_WORLD_SIZE") > 1) return connect();
  return std::make_unique<Ranks>();
}

unsigned ranks_on_this_machine() { return count_in_environment("OMPI_COMM_WORLD_LOCAL_SIZE"); }

}  // namespace ckpt
