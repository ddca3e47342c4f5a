#pragma once

// Which of pytest's tests a process works for.

#include "memprobe/program.h"

namespace memprobe::guard {

/// For the plugin's process. The text is empty between two tests. False if the job has too many such processes.
bool publish_running_test(const char* test);

/// That of the plugin in this process or an ancestor, else what pytest has put into the environment. Signal-safe.
void read_running_test(FixedText<1024>& test);

}  // namespace memprobe::guard
