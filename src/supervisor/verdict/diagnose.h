#pragma once

#include <string>
#include <vector>

#include "supervisor/verdict/observation.h"

namespace memprobe {

/// Explains one fault. `output_name` is what its block became, if that is known.
Finding diagnose(const Fault& fault, const std::string& output_name);

/// One finding for each distinct fault in the order they happened, then one for a crash or hang that left no record.
std::vector<Finding> diagnose(const Observation& seen);

/// "input (256 bytes)", "a scratch buffer (12 bytes)".
std::string describe_buffer(const Buffer& buffer);

/// "4 bytes past the end of input (256 bytes)".
std::string position_in(const Buffer& buffer);

/// "was killed by SIGSEGV", "exited with status 1".
std::string describe_wait_status(int wait_status);

/// "hung WHEN" or "was killed by SIGSEGV WHEN", and then the last output.
std::string describe_ending(const Observation& seen, std::string_view when);

/// The obstacle, if the status is that of a process which the machine, a scheduler or a person ended.
std::optional<Trouble> ended_from_outside(int wait_status);

/// The last lines that a process printed, as the tail of a message; empty when it printed nothing.
std::string last_words(const std::string& output_tail);

}  // namespace memprobe
