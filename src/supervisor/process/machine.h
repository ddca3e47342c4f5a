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

// `cgroups` is the text of a process's /proc/PID/cgroup.

/// The lowest limit of its cgroups, or what the machine has.
std::uint64_t memory_limit_bytes(const std::string& cgroups, const std::string& root = "");
/// How many processes the kernel has killed for lack of memory, on the machine or in its cgroup.
std::optional<std::uint64_t> memory_kills();
std::optional<std::uint64_t> memory_kills_in(const std::string& cgroups, const std::string& root = "");

/// What `ulimit -s` allows the main thread, where that is less than the usual 8 MiB.
std::optional<std::uint64_t> small_stack_limit_bytes();

/// What `ulimit -v` allows each process, where it is set.
std::optional<std::uint64_t> address_space_limit_bytes();

/// The rank that torchrun, MPI or Slurm gave this process; empty when none did.
std::string launcher_rank();

}  // namespace memprobe
