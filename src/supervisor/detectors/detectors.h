#pragma once

#include "supervisor/detectors/detector.h"
#include "supervisor/verdict/run_options.h"

namespace memprobe {

std::unique_ptr<Detector> make_guard_detector();
std::unique_ptr<Detector> make_valgrind_detector();
std::unique_ptr<Detector> make_asan_detector();
std::unique_ptr<Detector> make_guard_band_detector();
std::unique_ptr<Detector> make_compute_sanitizer(SanitizerTool tool);

inline std::unique_ptr<Detector> make_detector(const RunOptions& options, bool on_gpu) {
  if (on_gpu)
    return options.sanitizer == Sanitizer::none ? make_guard_band_detector() : make_compute_sanitizer(options.tool);
  switch (options.sanitizer) {
    case Sanitizer::none: return std::make_unique<Detector>();
    case Sanitizer::valgrind: return make_valgrind_detector();
    case Sanitizer::asan: return make_asan_detector();
    default: return make_guard_detector();
  }
}

}  // namespace memprobe
