#pragma once

#include "supervisor/heap/paths.h"
#include "supervisor/heap/survey/sizes.h"
#include "supervisor/heap/survey/torn_reads.h"

namespace memprobe::heap {

/// A walk that measures every object.
struct FullWalk {
  FullWalk(const MemoryImage& image, const PythonPlace& place, const Pace& pace, std::size_t cache_bytes,
           const OwnPackages& own_packages = {});

  HeapObjects heap() { return {python, torch}; }
  /// Reads malloc's heaps. Then it searches all memory that is not known to be free or data, for garbage and for what
  /// only native code holds.
  void walk_the_rest();

  CachedMemory memory;
  PythonObjects python;
  TorchObjects torch;
  Pages pages;
  MallocChunks chunks;
  Sizes sizes;
  TornReads torn_reads;
  ObjectGraph graph;
  Variables variables;
  PathFinder paths;
};

}  // namespace memprobe::heap
