// Preloaded into the ranks of a test, it harms one rank's calls on step files, and counts what each rank moves.
//
//   FAULT="RANK KIND N"   kill: dies at its Nth write or sync; hang: stops there; fail: they fail from the Nth on;
//                         slow: they wait for the file FAULT_GATE; flip: what it reads of step N in large parts is
//                         damaged
//   TRAFFIC=PREFIX        each rank leaves "BYTES_READ BYTES_WRITTEN" in the file PREFIX + its rank
#include <dlfcn.h>
#include <unistd.h>

#include <array>
#include <atomic>
#include <cerrno>
#include <csignal>
#include <cstdlib>
#include <fstream>
#include <sstream>
#include <string>

namespace {

std::string variable(const char* name) {
  const char* const value = std::getenv(name);
  return value != nullptr ? value : "";
}

struct Plan {
  std::string rank = variable("OMPI_COMM_WORLD_RANK");
  std::string victim, kind;
  long number = 0;
  std::atomic<long> calls = 0, read = 0, written = 0;

  Plan() { std::istringstream(variable("FAULT")) >> victim >> kind >> number; }
  ~Plan() {
    if (!variable("TRAFFIC").empty()) std::ofstream(variable("TRAFFIC") + rank) << read << ' ' << written;
  }
  [[nodiscard]] bool is(const char* wanted) const { return victim == rank && kind == wanted; }
};

Plan& plan() {
  static Plan one;
  return one;
}

// -1 unless it is a step file, whole or temporary.
long step_of(int descriptor) {
  std::array<char, 4096> path{};
  if (readlink(("/proc/self/fd/" + std::to_string(descriptor)).c_str(), path.data(), path.size() - 1) < 0) return -1;
  const std::size_t name = std::string_view(path.data()).rfind("/step_");
  return name != std::string::npos ? std::strtol(&path[name + 6], nullptr, 10) : -1;
}

bool fails(int descriptor) {
  if (step_of(descriptor) < 0 || ++plan().calls < plan().number) return false;
  if (plan().is("kill")) raise(SIGKILL);
  if (plan().is("hang")) raise(SIGSTOP);
  while (plan().is("slow") && access(variable("FAULT_GATE").c_str(), F_OK) != 0) usleep(1000);
  errno = ENOSPC;
  return plan().is("fail");
}

template <class Function>
Function* real(const char* name) {
  return reinterpret_cast<Function*>(dlsym(RTLD_NEXT, name));
}

}  // namespace

extern "C" ssize_t pwrite(int fd, const void* buf, size_t n, off_t offset) {
  const ssize_t done = fails(fd) ? -1 : real<decltype(pwrite)>("pwrite")(fd, buf, n, offset);
  if (done > 0 && step_of(fd) >= 0) plan().written += done;
  return done;
}

extern "C" int fsync(int fd) { return fails(fd) ? -1 : real<decltype(fsync)>("fsync")(fd); }

extern "C" ssize_t pread(int fd, void* buf, size_t nbytes, off_t offset) {
  const ssize_t done = real<decltype(pread)>("pread")(fd, buf, nbytes, offset);
  if (done > 0 && step_of(fd) >= 0) plan().read += done;
  if (done > 20'000 && plan().is("flip") && step_of(fd) == plan().number) *static_cast<char*>(buf) ^= 1;
  return done;
}
