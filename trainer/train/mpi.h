// The ranks that Open MPI's mpirun has started. The library is loaded only then, so nothing else needs it or waits for
// it.
#pragma once

#include <memory>

#include "format/run/ranks.h"

namespace ckpt {

// A process on its own, unless mpirun has started several. BadUsage if another launcher has. Destroying the result
// waits for all of them; during an exception it ends the job.
[[nodiscard]] Result<std::unique_ptr<Ranks>> join_ranks();

// Whether this build can join ranks, and whether this machine has the library for it, in words.
[[nodiscard]] std::string mpi_support();

// How many of them run on this machine.
[[nodiscard]] unsigned ranks_on_this_machine();

}  // namespace ckpt
