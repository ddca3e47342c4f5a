#pragma once

#include "supervisor/verdict/case.h"
#include "supervisor/verdict/observation.h"

namespace memprobe {

/// The one that ended the command, or 0.
int fatal_signal(const ProgramReport& seen);
bool failed_by_itself(const ProgramReport& seen);

std::string why_no_device_tensor(const ProgramReport& seen);
std::string describe_shortage(const Shortage& shortage);
/// Why the memory of a device that the program used was not counted; or nothing.
std::string uncounted_devices(const ProgramReport& seen);
std::string describe_unwatched(const ProgramReport& seen);

/// Why the lack of a finding in one run of a program is no pass.
std::optional<Trouble> obstacle_in_program(const ProgramRequest& asked, const ProgramReport& seen);

}  // namespace memprobe
