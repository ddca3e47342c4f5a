#pragma once

#include <memory>

#include "supervisor/detectors/detector.h"

namespace memprobe {

/// Hears how many of how many cases are done.
using Progress = std::function<void(std::size_t done, std::size_t total)>;

/// The search that runs a command line's cases on all lanes, and reports them in their order.
///
/// Under `--sweep` it goes on to edge cases around them, and keeps the first outcome of each cause, with a count. Then,
/// as under `--shrink`, it shrinks each failure. The arguments must outlive it.
std::unique_ptr<Search> sweep(std::vector<Case> cases, const Settings& settings, const DetectorTraits& detector,
                              const Progress& progress);

}  // namespace memprobe
