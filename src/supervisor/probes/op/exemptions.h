#pragma once

// Operators that by design leave output unset, write an input that their schema does not mark, or depend on the layout.

#include <string>
#include <vector>

#include "memprobe/request.h"

namespace memprobe {

/// The outputs of these calls that may hold unset bytes.
std::vector<OutputIndex> outputs_unset_by_design(const std::vector<Call>& calls);

/// Why the calls may give another result in another layout; or nothing.
std::string reason_to_differ(const std::vector<Call>& calls);

/// Whether one of the calls may write the argument with that name.
bool is_written_by_design(const std::vector<Call>& calls, const std::string& argument);

/// Why a device may give other results than the CPU; empty if it may not, but for the outputs of the others.
std::string reason_to_differ_by_device(const std::vector<Call>& calls);
std::vector<OutputIndex> outputs_left_to_the_device(const std::vector<Call>& calls);
std::vector<OutputIndex> outputs_that_follow_ties(const std::vector<Call>& calls);

}  // namespace memprobe
