#pragma once

#include <string>
#include <vector>

#include "supervisor/verdict/observation.h"

namespace memprobe {

/// Explains one fault.
Finding diagnose(const Fault& fault, const BlockNames& names);

/// One finding for each distinct fault in the order they happened, then one for a crash or hang that left no record.
std::vector<Finding> diagnose(const Observation& seen);

Buffer named_buffer(const NamedBlock& block, std::uint64_t size_bytes, std::int64_t offset_bytes);

/// "the input self", "the output of step 0".
std::string buffer_name(const Buffer& buffer);

/// "the input self (256 bytes)", "a scratch buffer (12 bytes)".
std::string describe_buffer(const Buffer& buffer);

/// "the first byte past the end of the input self (20 bytes): element 5, where the last is 4".
std::string position_in(const Buffer& buffer);

std::string signal_name(int number);

/// "was killed by SIGSEGV", "exited with status 1".
std::string describe_wait_status(int wait_status);

/// "hung WHEN" or "was killed by SIGSEGV WHEN", and then the last output.
std::string describe_ending(const Observation& seen, std::string_view when);

/// The obstacle, if the status is that of a process which the machine, a scheduler or a person ended.
std::optional<Trouble> ended_from_outside(int wait_status);

/// The last lines that a process printed, as the tail of a message; empty when it printed nothing.
std::string describe_last_output(const std::string& output_tail);

}  // namespace memprobe
