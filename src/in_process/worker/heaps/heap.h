#pragma once

#include <string>
#include <string_view>

#include "memprobe/guard.h"
#include "memprobe/request.h"

namespace memprobe {

/// The worker's side of a detector on the CPU. With no detector, all is null or false.
struct Heap {
  const HeapApi* api = nullptr;
  const GuardApi* guard = nullptr;  ///< only the guard heap has one
  /// For an outside tool: whether it objects to a read of the address. Nothing is reported.
  bool (*catches_read)(const void* address) = nullptr;
  /// For one that tracks unset memory itself: one byte for each of `bytes`, with the bits set that were never written.
  std::string (*undefined_bits)(std::string_view bytes) = nullptr;
  bool fills = false;                  ///< it fills new blocks as a run asks, so two runs show unset memory
  bool only_during_calls = false;      ///< it reports nothing outside `operator_runs`, not even a bad free
  bool needs_instrumentation = false;  ///< it sees only code that was built for it
};

/// Throws CannotCheck when the detector is not loaded into this process.
Heap start_heap(Sanitizer sanitizer);

}  // namespace memprobe
