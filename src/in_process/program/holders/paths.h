#pragma once

#include "in_process/program/holders/message.h"

namespace memprobe::guard {

/// Writes the steps from a variable to a walked object; for garbage, those round the cycle that holds it. It may give
/// an object on the way its `__dict__`, so no walk may follow.
void write_path_to(std::uint32_t object, Message& message);

}  // namespace memprobe::guard
