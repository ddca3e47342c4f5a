#pragma once

#include "supervisor/verdict/case.h"

namespace memprobe {

/// Fails when heap bytes, mappings, descriptors or threads grow steadily. `stacks` name the evidence's sites.
void judge_leak(const LeakRequest& asked, const LeakEvidence& seen, const std::vector<Stack>& stacks, Result& result);

}  // namespace memprobe
