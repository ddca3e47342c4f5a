#pragma once

// The functions that this library's own stand in front of. Looking one up takes the loader's lock, which no signal
// handler or child of vfork may do, so all are looked up together as the process starts.

#include <dlfcn.h>
#include <fcntl.h>
#include <pthread.h>
#include <spawn.h>
#include <sys/mman.h>
#include <sys/shm.h>
#include <unistd.h>

#include <array>
#include <csetjmp>
#include <csignal>
#include <cstdio>
#include <cstdlib>
#include <optional>

namespace memprobe::guard {

/// Becomes a pointer to the next function of that name, or null.
struct NextSymbol {
  const char* name;

  template <typename Function>
  operator Function*() const {
    return reinterpret_cast<Function*>(dlsym(RTLD_NEXT, name));
  }
};

/// glibc's `struct mallinfo2`, which versions before 2.33 lack.
struct MallocStatistics {
  std::size_t heap_bytes;
  std::array<std::size_t, 3> counts;
  std::size_t mapped_bytes;
  std::array<std::size_t, 3> in_use;
  std::size_t free_bytes;
  std::size_t top_bytes;
};

struct NextFunctions {
  using Jump = void (*)(sigjmp_buf, int);

  decltype(&::write) write = NextSymbol{"write"};
  decltype(&::pthread_create) pthread_create = NextSymbol{"pthread_create"};
  void (*finalize)(void*) = NextSymbol{"__cxa_finalize"};

  int (*sigaction)(int, const struct sigaction*, struct sigaction*) = NextSymbol{"sigaction"};
  decltype(&::signal) signal = NextSymbol{"signal"};
  decltype(&::signal) sysv_signal = NextSymbol{"__sysv_signal"};
  decltype(&::sigprocmask) sigprocmask = NextSymbol{"sigprocmask"};
  decltype(&::pthread_sigmask) pthread_sigmask = NextSymbol{"pthread_sigmask"};
  Jump jump = NextSymbol{"siglongjmp"};  ///< glibc's `longjmp` and `_longjmp` are this same function
  Jump checked_jump = NextSymbol{"__longjmp_chk"};

  decltype(&::execve) execve = NextSymbol{"execve"};
  decltype(&::execvpe) execvpe = NextSymbol{"execvpe"};
  decltype(&::fexecve) fexecve = NextSymbol{"fexecve"};
  decltype(&::posix_spawn) posix_spawn = NextSymbol{"posix_spawn"};
  decltype(&::posix_spawnp) posix_spawnp = NextSymbol{"posix_spawnp"};
  decltype(&::system) system = NextSymbol{"system"};
  decltype(&::popen) popen = NextSymbol{"popen"};
  decltype(&::setenv) setenv = NextSymbol{"setenv"};
  decltype(&::unsetenv) unsetenv = NextSymbol{"unsetenv"};
  decltype(&::putenv) putenv = NextSymbol{"putenv"};

  decltype(&::mmap) mmap = NextSymbol{"mmap"};
  decltype(&::munmap) munmap = NextSymbol{"munmap"};
  decltype(&::mremap) mremap = NextSymbol{"mremap"};
  decltype(&::mprotect) mprotect = NextSymbol{"mprotect"};
  decltype(&::madvise) madvise = NextSymbol{"madvise"};
  decltype(&::msync) msync = NextSymbol{"msync"};
  decltype(&::mincore) mincore = NextSymbol{"mincore"};
  decltype(&::mlock) mlock = NextSymbol{"mlock"};
  decltype(&::mlock2) mlock2 = NextSymbol{"mlock2"};
  decltype(&::shmat) shmat = NextSymbol{"shmat"};
  decltype(&::shmdt) shmdt = NextSymbol{"shmdt"};
  decltype(&::syscall) syscall = NextSymbol{"syscall"};
  MallocStatistics (*malloc_statistics)() = NextSymbol{"mallinfo2"};

  char* (*strerror)(int) = NextSymbol{"strerror"};
  char* (*strerror_r)(int, char*, std::size_t) = NextSymbol{"strerror_r"};
  decltype(&::posix_fallocate) posix_fallocate = NextSymbol{"posix_fallocate"};
};

/// Empty until `next` has been called.
inline constinit std::optional<NextFunctions> next_functions;

/// Other libraries' constructors run before this one's, and may call first. Starting a thread calls too, so the first
/// call has no rival.
inline const NextFunctions& next() {
  if (!next_functions) next_functions = NextFunctions{};
  return *next_functions;
}

}  // namespace memprobe::guard
