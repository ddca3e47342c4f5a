#pragma once

#include <fcntl.h>
#include <sys/mman.h>
#include <sys/stat.h>
#include <unistd.h>

#include <cstdlib>

#include "memprobe/program.h"

namespace memprobe::guard {

/// Null in a process that cannot reach the supervisor's file.
inline ProgramState* map_state() {
  const char* path = std::getenv(kProgramVariable);
  const int file = path != nullptr ? open(path, O_RDWR | O_CLOEXEC) : -1;
  if (file < 0) return nullptr;
  struct stat status {};
  const bool fits = fstat(file, &status) == 0 && status.st_size == sizeof(ProgramState);
  void* pages = fits ? mmap(nullptr, sizeof(ProgramState), PROT_READ | PROT_WRITE, MAP_SHARED, file, 0) : MAP_FAILED;
  close(file);
  return pages == MAP_FAILED ? nullptr : static_cast<ProgramState*>(pages);
}

}  // namespace memprobe::guard
