#pragma once

// The highest live bytes of any process lie in the memory that the job shares, so that they outlast a kill. Under
// `--peak`, each site also keeps what it held at its process's highest moment.

#include <cstdint>

#include "memprobe/peak_record.h"
#include "in_process/program/memory/history.h"

namespace memprobe::guard {

/// While set, what this thread allocates is memprobe's own, and makes no peak.
inline constinit thread_local bool above_peak_is_ours = false;

/// For each new level of this process's live bytes. It needs no lock.
void note_live_bytes(Space space, std::int64_t bytes);
void note_reserved_bytes(Space space, std::int64_t bytes);

/// Called at intervals, so that a report of the running job has the figure.
void publish_live_bytes();

/// It goes up with each new peak. A live block was part of the peak if this has gone up since it was counted.
std::uint64_t peak_number(Space space);

// For these five, the caller holds `history_mutex`, and counts a block before the live bytes rise by it. `site` may be
// null.

void count_in_role(const CountedSite* site, Role role, std::int64_t bytes, std::int64_t blocks);
/// For a block whose role at the peak has become known only since.
void change_role_at_peak(const CountedSite* site, Role from, Role to, std::int64_t bytes, std::int64_t blocks);
void note_shape(const CountedSite* site, const TensorShape& shape, std::int64_t bytes);
void note_graph_fate(const CountedSite* site, GraphFate fate);
void note_allocating_stack(std::uint32_t python_stack);

/// For after a block that has a site. It adds to the curve, and tells the supervisor if the peak has changed by enough.
void tell_peak_if_due(const CountedSite& site);

/// The supervisor knows the process from then on.
bool has_told_peak(Space space);

void note_refusal(std::size_t bytes, Space space = kHostSpace);
/// For each tensor, as a program that makes one has got over a refusal.
void forget_refusal(Space space);

void note_peak_at_exit();
void forget_peak_after_fork();

}  // namespace memprobe::guard
