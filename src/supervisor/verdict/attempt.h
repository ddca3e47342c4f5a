#pragma once

#include "supervisor/verdict/case.h"
#include "supervisor/verdict/observation.h"

namespace memprobe {

/// One run of a case. A verdict may take several.
struct Attempt {
  const Case* planned = nullptr;
  Work work;  ///< the case's, perhaps with other settings for the heap
  Limits limits;
  bool fresh_process = false;  ///< no other case may have run in its process
  bool without_tool = false;   ///< the detector's outside tool failed, so it runs with the checks that need none
};

}  // namespace memprobe
