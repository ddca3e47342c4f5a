#pragma once

#include "supervisor/detectors/detector.h"

namespace memprobe {

/// Guard pages and canaries, from the preloaded guard heap.
std::unique_ptr<Detector> make_guard_detector(const Settings& settings);
std::unique_ptr<Detector> make_back_end_detector(const Settings& settings);

}  // namespace memprobe
