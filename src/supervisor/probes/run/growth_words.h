#pragma once

// The words for a rise, and the notes on one that is no finding.

#include "common/base/text.h"
#include "supervisor/probes/run/growth_sites.h"

namespace memprobe {

/// An interpreter's own tables grow by this much.
inline constexpr std::int64_t kLeastNotedRiseBytes = 128 << 10;
inline constexpr std::size_t kMaxNamedInNote = 3;

double rate_of(const Rise& rise);
std::string describe_rise(const Rise& rise);
/// ": tensors from train.py:12", for the first few; or nothing.
std::string name_growth_sites(const std::vector<GrowthSite>& groups);

/// A tensor or an array that fills is the program's own buffer, whose size it chose. An extension's block is its pool.
std::optional<Rise> rise_in_pool(const ProcessMemory& process);
bool keeps_graphs(const GrowthSite& group);

void add_memory_notes(const ProcessMemory& process, std::int64_t tolerance_bytes, Words& notes);

}  // namespace memprobe
