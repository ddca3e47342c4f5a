#pragma once

#include "supervisor/detectors/detector.h"

namespace memprobe {

/// AddressSanitizer, for a `--load` library that was built with it.
std::unique_ptr<Detector> make_asan_detector(const Settings& settings);

}  // namespace memprobe
