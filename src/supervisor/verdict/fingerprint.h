#pragma once

#include <string>

#include "memprobe/finding.h"

namespace memprobe {

/// How far apart two findings may be.
enum class Across {
  repeats,  ///< they come from the same call, under the same callers and in the same test
  /// One bug would explain them, whatever the dtype or size. In a program, a fault in an extension is one bug whichever
  /// lines call it, and any other is a bug of the line, in Python or in C++.
  inputs,
  edits,  ///< also in another checkout, or after an edit elsewhere: this holds no folder and no line number
};

/// A job has at most one of each such kind. It is about a size, so no baseline excuses it.
bool is_about_peak(const Finding& finding);
bool is_about_growth(const Finding& finding);

/// Equal for findings that are the same. The ids of a hunt hold a hash of it.
std::string fingerprint(const Finding& finding, Across across = Across::inputs);

}  // namespace memprobe
