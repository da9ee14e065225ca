#pragma once

#include <cstdint>

namespace ckpt {

// The bytes that this process can still take without swapping or being killed: the least that the machine, its control
// groups (a container, a Slurm job) and its address-space limit allow. An estimate.
[[nodiscard]] std::uint64_t available_memory();

}  // namespace ckpt
