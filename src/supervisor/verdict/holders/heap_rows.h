#pragma once

// Turns what a survey found into the rows of a report.

#include "common/base/text.h"
#include "supervisor/heap/survey/survey.h"

namespace memprobe {

/// Gives the parts their names, and joins those that have the same. `kernel` has the resident size and the part of it
/// that files take, where the kernel has said them.
Heap heap_of(heap::Survey survey, const ResidentAccount& kernel = {});

/// Those that are worth a row, in their order, and one row on each device for all the others.
std::vector<HeapHolder> listed_holders(std::vector<HeapHolder> holders);

/// Gives each row its change since `before`, and adds rows for the holders that have gone.
void add_changes(const std::vector<HeapHolder>& before, std::vector<HeapHolder>& now);

/// What would free it, or nothing.
std::string advice_for(const HeapHolder& row);

/// A look that an earlier report has.
struct SavedHeap {
  std::string id;
  int pid = 0;
  std::vector<HeapHolder> holders;
  std::int64_t resident_bytes = 0;
};

}  // namespace memprobe
