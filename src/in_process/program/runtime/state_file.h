#pragma once

#include <fcntl.h>
#include <sys/mman.h>
#include <sys/stat.h>
#include <unistd.h>

#include <cstdlib>
#include <type_traits>

#include "memprobe/program.h"

namespace memprobe::guard {

/// Takes the descriptor, which may be -1. Null when it is no such file.
template <typename Shared>
Shared* map_shared(int file) {
  if (file < 0) return nullptr;
  struct stat status {};
  const bool fits = fstat(file, &status) == 0 && status.st_size == sizeof(Shared);
  const int protection = PROT_READ | (std::is_const_v<Shared> ? 0 : PROT_WRITE);
  void* pages = fits ? mmap(nullptr, sizeof(Shared), protection, MAP_SHARED, file, 0) : MAP_FAILED;
  close(file);
  return pages == MAP_FAILED ? nullptr : static_cast<Shared*>(pages);
}

/// Null in a process that cannot reach the supervisor's file.
inline const ProgramSettings* map_settings() {
  const char* path = std::getenv(kProgramVariable);
  return map_shared<const ProgramSettings>(path != nullptr ? open(path, O_RDONLY | O_CLOEXEC) : -1);
}

/// Null without settings, and in a process of another user.
inline ProgramState* map_state(const ProgramSettings* from) {
  return map_shared<ProgramState>(from != nullptr ? open(from->state_file.data(), O_RDWR | O_CLOEXEC) : -1);
}

}  // namespace memprobe::guard
