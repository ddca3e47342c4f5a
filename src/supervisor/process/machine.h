#pragma once

#include <cstdint>
#include <optional>
#include <string>

#include "memprobe/report.h"

namespace memprobe {

/// Everything but the LibTorch versions.
Platform describe_platform();

/// "glibc" for the C library's own, else the library's file name.
std::string malloc_name(const std::string& library_path);

/// The least that the machine, this process's cgroup or any cgroup above it has free. `root` stands for `/`.
std::uint64_t free_memory_bytes(const std::string& root = "");

/// What `ulimit -s` allows the main thread, where that is less than the usual 8 MiB.
std::optional<std::uint64_t> small_stack_limit_bytes();

/// What `ulimit -v` allows each process, where it is set.
std::optional<std::uint64_t> address_space_limit_bytes();

/// The rank that torchrun, MPI or Slurm gave this process; empty when none did.
std::string launcher_rank();

}  // namespace memprobe
