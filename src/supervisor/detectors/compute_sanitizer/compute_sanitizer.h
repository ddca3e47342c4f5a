#pragma once

#include "supervisor/detectors/detector.h"

namespace memprobe {

/// NVIDIA's compute-sanitizer, with the settings' tool.
std::unique_ptr<Detector> make_compute_sanitizer(const Settings& settings);
/// The checks on a GPU that need no outside tool.
std::unique_ptr<Detector> make_guard_band_detector(const Settings& settings);

}  // namespace memprobe
