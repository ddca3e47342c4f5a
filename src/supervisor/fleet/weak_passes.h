#pragma once

#include <vector>

#include "supervisor/fleet/fleet.h"

namespace memprobe {

/// Takes the detectors off each outcome. A pass then says which it went without, if another host or the baseline used
/// all of its detectors and more, or failed the case with others.
void mark_weak_passes(Fleet& fleet, const std::vector<Fleet::Host*>& hosts);

}  // namespace memprobe
