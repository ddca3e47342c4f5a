#pragma once

// Under `--leaks`, each new process is written down with the line that started it, in case such processes pile up.

#include <sys/types.h>

#include <cstdint>

namespace memprobe::guard {

/// For the thread that is starting a process; also after vfork. `kNoSite` if there is no line.
std::uint32_t site_of_birth();
void note_birth(pid_t child, pid_t parent, std::uint32_t site);

/// For shared memory that is being mapped. Under `--peak` too.
void note_segment(int descriptor);

}  // namespace memprobe::guard
