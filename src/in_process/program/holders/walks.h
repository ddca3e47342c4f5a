#pragma once

// When to look for the holders of memory: as the peak rises, and as sites keep growing. A walk runs on a thread of its
// own, once that has the GIL. The thread that asked waits for it, unless it has the GIL itself. The caller holds no
// lock.

#include <cstdint>

#include "in_process/program/memory/history.h"

namespace memprobe::guard {

/// For when Python has started. It needs the GIL.
void prepare_for_walks();

/// For after a block that has a site, and that is no part of start-up.
void walk_if_peak_rose(const void* block, const CountedSite& site);
void walk_at_refusal(Space space);
/// For the block at which it is time to look at the pages.
void walk_if_sites_grew(const void* block);

/// For a test that is above one of its limits, whatever the walk costs. The second waits for it.
void walk_for_test(bool (*is_wanted)(const LiveBlock&), const void* new_block);
void finish_walk_for_test();

/// The program's own threads send, as a descriptor that a stranger opens could change which one they get.
void send_finished_walk();

std::uint32_t walks_begun();
void forget_walks_after_fork();

}  // namespace memprobe::guard
