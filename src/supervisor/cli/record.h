#pragma once

#include "memprobe/report.h"
#include "supervisor/cli/output_file.h"

namespace memprobe {

/// Writes the calls that a program made as a plan. Each of its findings in an operator gets the `op` command that shows
/// it again, if one does. A plan that is empty or cannot be written makes a `pass` an `error`.
void save_recording(const OutputFile& plan, Result& result);

}  // namespace memprobe
