#pragma once

#include <optional>

#include "memprobe/python_place.h"
#include "supervisor/heap/image/memory_image.h"

namespace memprobe::heap {

/// Finds the interpreter of a process that tells us nothing. None if it has no Python. Its `modules` are 0 if that is
/// not running. Throws UnknownLayout.
std::optional<PythonPlace> find_python(const MemoryImage& image);

}  // namespace memprobe::heap
