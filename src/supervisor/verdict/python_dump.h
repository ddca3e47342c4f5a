#pragma once

// Reads the stacks that Python's faulthandler writes.

#include <cstdint>
#include <string_view>
#include <vector>

#include "memprobe/finding.h"

namespace memprobe {

struct PythonThread {
  std::uint64_t id = 0;  ///< 0 in the dump of a single thread
  Stack stack;
};

/// Python lists its newest thread first. Lines that it does not understand are passed over.
std::vector<PythonThread> parse_python_dump(std::string_view text);

}  // namespace memprobe
