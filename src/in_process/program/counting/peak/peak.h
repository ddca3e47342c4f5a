#pragma once

// Under `--peak`, each site keeps what it held at its process's highest moment.

#include "in_process/program/counting/state.h"

namespace memprobe::guard {

/// 0 outside any layer, and when there is no room for more.
std::uint32_t number_of_part(Counts& counts, std::uint32_t site, const Layer& layer);
/// For before the live bytes rise by the block.
void count_in_role(Counts& counts, const LiveBlock& block, Role role, std::int64_t bytes, std::int64_t blocks);
/// For a block whose role at the peak has become known only since.
void change_role_at_peak(Counts& counts, const LiveBlock& block, Role role, std::int64_t bytes, std::int64_t blocks);
/// That of the tensor which this thread is making, where LibTorch has told it.
void note_shape(Counts& counts, const LiveBlock& tensor);
void note_graph_fate(Counts& counts, std::uint32_t site, GraphFate fate);

/// For after a block that has a site. It adds to the curve, and says whether the peak has changed by enough to be sent.
bool note_block_for_peak(Counts& counts, std::uint32_t site);
void write_peak(Counts& counts, Space space);
void write_last_peak(Counts& counts, Space space);
void forget_peak_after_fork(Counts& counts);

// For these two, the caller holds no lock.

void note_refusal(std::size_t bytes, Space space = kHostSpace);
/// For each tensor, as a program that makes one has got over a refusal.
void forget_refusal(Space space);

}  // namespace memprobe::guard
