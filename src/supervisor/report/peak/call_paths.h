#pragma once

// The ways to a site's bytes, as flame graphs and profiles show them.

#include "memprobe/peak.h"

namespace memprobe {

/// The outermost first. In a backward pass, its operator follows, and the forward pass that made the node.
Stack call_path_of(const PeakSite& site);

/// From the model down to the site's module, each as a frame's function.
Stack module_path_of(const PeakModule& module);

}  // namespace memprobe
