#pragma once

#include "memprobe/peak.h"

namespace memprobe {

/// Gives each site its change since the baseline, adds those that have gone, and puts the largest change first. Sites
/// are matched without folders or line numbers, so across edits and versions of libraries.
void add_changes(const Peak& baseline, Peak& peak);

}  // namespace memprobe
