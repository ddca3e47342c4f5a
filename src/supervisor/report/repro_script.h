#pragma once

#include <string>

#include "supervisor/verdict/case.h"

namespace memprobe {

/// A Python script that needs only PyTorch, and makes the calls of a failing case on the same values.
std::string format_repro_script(const Work& work, const Result& result, const Settings& settings);

}  // namespace memprobe
