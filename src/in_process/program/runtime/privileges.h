#pragma once

#include <fcntl.h>

namespace memprobe::guard {

/// The file that a call of the exec family names.
struct Executable {
  const char* name;       ///< empty for the file that `folder` itself is
  int folder = AT_FDCWD;  ///< where a relative name starts
  bool on_path = false;
};

/// The loader preloads nothing into a program that gains privileges, as a setuid one does. This tells the supervisor of
/// such a program. It uses only the stack.
void note_if_privileged(const Executable& executable);

}  // namespace memprobe::guard
