#pragma once

// A program that sets its own RLIMIT_AS below what the guard heap has reserved could map nothing more. So the kernel is
// given that limit plus the reserve, and the program is told the one that it set.

#include <sys/resource.h>
#include <sys/syscall.h>
#include <unistd.h>

#include <cerrno>
#include <optional>

namespace memprobe::guard {

struct RaisedLimit {
  rlimit asked;
  rlimit given;
};

inline constinit std::optional<RaisedLimit> raised_address_limit;

inline int system_limit(pid_t pid, int resource, const rlimit* wanted, rlimit* earlier) {
  return static_cast<int>(syscall(SYS_prlimit64, pid, resource, wanted, earlier));
}

/// The next program starts without the reserve.
template <typename Exec>
int with_asked_address_limit(Exec exec) {
  if (!raised_address_limit || system_limit(0, RLIMIT_AS, &raised_address_limit->asked, nullptr) != 0) return exec();
  const int result = exec();
  const int error = errno;
  system_limit(0, RLIMIT_AS, &raised_address_limit->given, nullptr);  // only root may raise a hard limit again
  errno = error;
  return result;
}

}  // namespace memprobe::guard
