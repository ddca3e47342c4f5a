#pragma once

#include "in_process/program/counting/state.h"
#include "in_process/program/runtime/libraries.h"
#include "in_process/program/runtime/next.h"

namespace memprobe::guard {

/// All is 0 if only another allocator than the one in use would tell. It takes malloc's locks, so the caller holds
/// none.
inline MallocStatistics malloc_statistics() {
  const auto statistics = next().malloc_statistics;
  const bool is_in_use =
      statistics != nullptr && &library_of(reinterpret_cast<const void*>(statistics)) == &library_of(platform_malloc());
  return is_in_use ? statistics() : MallocStatistics{};
}

}  // namespace memprobe::guard
