#pragma once

#include "common/base/text.h"
#include "memprobe/finding.h"

namespace memprobe {

/// The lines under a finding's message that say where it happened, and where its buffer was allocated and freed.
Words finding_lines(const Finding& finding);

/// " [3 cases]", to follow the message of a finding that showed more than once.
std::string repeats_of(const Finding& finding);

/// As in `f32 5x64`; empty where that is not known.
std::string describe_elements(const Elements& elements);

/// Its file, function and source.
std::string describe_library_frame(const Frame& frame);

/// Relative, if it lies under the working folder or is an installed Python file.
std::string from_here(const std::string& path);

}  // namespace memprobe
