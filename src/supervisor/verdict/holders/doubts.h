#pragma once

// A steady rise is not always a leak. Its holders tell.

#include <functional>

#include "supervisor/verdict/observation.h"

namespace memprobe {

/// Whether a loop reads what its last turn left in the variable of that number. None if that is not known.
using IsCarried = std::function<std::optional<bool>(std::uint32_t variable)>;

/// Takes out of the process's rise what one call into a library holds, and ever larger blocks that replace each other.
void weigh_doubts(ProcessMemory& process, std::int64_t tolerance_bytes, const IsCarried& is_carried);

}  // namespace memprobe
