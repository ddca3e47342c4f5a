#pragma once

// Which of a library's Python frames say what was going on.

#include "common/base/text.h"
#include "memprobe/finding.h"

namespace memprobe {

/// Whether it only passes a call on. None of the user's own does.
bool is_wrapper_frame(const Frame& frame);

/// The frames within the user's innermost one.
struct LibraryFrames {
  /// One of torch's that does more than run an operator, and the innermost outside torch, as far as there are such.
  Stack innermost;
  Words callers;  ///< the outermost few functions that lead there, from the inside out
};

LibraryFrames library_frames_of(const Stack& python_stack);

}  // namespace memprobe
