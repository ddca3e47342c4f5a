#pragma once

// `memprobe inspect`: looks at processes that were not started under memprobe.

#include "memprobe/report.h"
#include "supervisor/verdict/holders/heap_rows.h"

namespace memprobe {

struct InspectOptions {
  std::optional<int> pid;
  std::string core;  ///< in its place
  std::optional<double> watch_seconds;
  std::optional<std::int64_t> tolerance_bytes;
  bool has_children = true;
};

/// One result for each process, the given one first. Throws CannotCheck if there is no such process or core file.
std::vector<Result> inspect(const InspectOptions& options);

/// Gives each holder its change since the saved look at that process. There must be at least one.
void compare_with_saved(const std::vector<SavedHeap>& saved, std::vector<Result>& results);

}  // namespace memprobe
