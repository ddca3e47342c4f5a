#pragma once

#include "supervisor/heap/graph.h"

namespace memprobe::heap {

/// Python gives the address of a freed list, tuple or dict to the very next one. So a walk that reads a container a
/// moment after the reference to it may find another container there, and would give its entries the wrong holder.
class TornReads {
 public:
  explicit TornReads(PythonObjects& walked);

  /// Whether a fresh reading of both ends of that reference differs from the walk's.
  bool has_changed(const WalkedObject& from, const Reference& reference);

 private:
  PythonObjects& walked_;
  CachedMemory memory_;
  PythonObjects fresh_;
  int checks_left_;
};

}  // namespace memprobe::heap
