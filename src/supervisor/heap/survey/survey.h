#pragma once

// Finds all that a process's Python and LibTorch hold, with no help from the process.

#include "common/base/own_packages.h"
#include "memprobe/heap.h"
#include "memprobe/python_place.h"
#include "supervisor/heap/graph.h"

namespace memprobe::heap {

/// A row whose holder has no words yet.
struct SurveyedPart {
  HeapHolder row;
  HolderPath place;               ///< to the holder; empty for one that stands for many
  std::vector<HolderPath> paths;  ///< to some of its bytes, spread evenly over them
};

struct Survey {
  std::vector<SurveyedPart> parts;
  ResidentAccount account;  ///< without `unexplained_bytes`
  std::string torch;
  std::uint64_t objects = 0;
};

struct SurveyRequest {
  PythonPlace python;
  bool may_change = true;  ///< the process runs while it is read
  std::size_t cache_bytes = CachedMemory::kUsualBytes;
  /// It leaves out libraries, garbage and native code if the program's own variables hold this much.
  std::int64_t enough_bytes = INT64_MAX;
  OwnPackages own_packages;
};

/// None if `pace` stopped it. Throws UnknownLayout.
std::optional<Survey> survey(const MemoryImage& image, const SurveyRequest& request, const Pace& pace);

}  // namespace memprobe::heap
