#pragma once

#include <string>

#include "supervisor/probes/table.h"

namespace memprobe {

/// A shell command that runs the case alone, with every option that could change its outcome.
/// `torch` is the user's `--torch`, if any; `malloc` is the preloaded allocator that served it, if any.
std::string reproduce_command(const Probe& probe, const Outcome& outcome, const Settings& settings,
                              const std::string& torch, const std::string& malloc);

}  // namespace memprobe
