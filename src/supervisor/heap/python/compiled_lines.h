#pragma once

#include <map>

#include "supervisor/heap/python/objects.h"

namespace memprobe::heap {

/// For a file that `torch.compile` has generated: from each of these lines on, the traceback of the model's code that
/// it stands for, as Python prints one. Inductor keeps that for its profiler.
std::map<std::uint32_t, std::string> read_compiled_lines(PythonObjects& python, const std::string& file);

}  // namespace memprobe::heap
