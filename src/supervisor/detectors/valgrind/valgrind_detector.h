#pragma once

#include "supervisor/detectors/detector.h"

namespace memprobe {

/// valgrind's memcheck.
std::unique_ptr<Detector> make_valgrind_detector(const Settings& settings);

}  // namespace memprobe
