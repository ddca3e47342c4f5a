#pragma once

// The one list of detectors. Nothing outside this folder knows which one is in use.

#include "supervisor/detectors/detector.h"

namespace memprobe {

/// The values of `--sanitizer`.
Words sanitizer_names();

/// Reads `NAME[:TOOL]` into the settings. Throws UsageError.
void set_sanitizer(const std::string& text, Settings& settings);
/// Throws a UsageError when the sanitizer cannot watch the chosen devices.
void check_sanitizer_fits_devices(const Settings& settings);

/// For the settings' device.
std::unique_ptr<Detector> make_detector(const Settings& settings);
/// The `--sanitizer` value that chooses the same detector on the settings' device; empty for the default.
std::string sanitizer_option(const Settings& settings);

}  // namespace memprobe
