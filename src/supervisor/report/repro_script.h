#pragma once

#include <string>

#include "memprobe/report.h"
#include "memprobe/request.h"

namespace memprobe {

/// A Python script that needs only PyTorch, and makes the program's calls on the same input values.
/// `libraries` are those of `--load`. Throws CannotCheck when an input file can no longer be read.
std::string format_repro_script(const Program& program, const Result& result, const std::vector<std::string>& libraries,
                                int threads);

}  // namespace memprobe
