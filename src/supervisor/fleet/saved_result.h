#pragma once

// Reads back what report/json.cpp writes, in any release. A field that a release lacked keeps its default. These throw
// a Json::exception or a UsageError where a field has the wrong form.

#include "memprobe/report.h"

namespace memprobe {

Finding saved_finding(const Json& saved);
Peak saved_peak(const Json& saved);
Heap saved_heap(const Json& saved);
Result saved_result(const Json& saved);
Platform saved_platform(const Json& saved);

}  // namespace memprobe
