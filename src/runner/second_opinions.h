// How a worker is started under valgrind or ASan.
#pragma once

#include "runner/worker.h"

namespace memprobe {

/// The words that go before the worker's. Each process logs to `PID.xml` in the folder. Throws CannotCheck.
Words valgrind_command(const std::string& log_folder);

/// The runtime among `linked`, else the compiler's own, as clang links none into a shared library.
std::string find_asan_runtime(const Words& linked);

/// Preloads the runtime, after whatever the spec preloads already.
void add_asan(WorkerSpec& spec, const std::string& runtime);

}  // namespace memprobe
