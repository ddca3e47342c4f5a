#pragma once

#include "supervisor/heap/python/objects.h"

namespace memprobe::heap {

struct FrameVariable {
  Address name = 0;
  Reference value;
  bool is_shared = false;  ///< with an inner or an outer function
};

/// The variables of a frame that have a value.
std::vector<FrameVariable> variables_of(PythonObjects& python, Address frame);

/// The slots of a frame's stack of values that are in use, where the frame is not running.
std::vector<Reference> stack_of_resting_frame(PythonObjects& python, Address frame);

/// A copy of a frame that a thread is in.
struct RunningFrame {
  Address address = 0;
  Address code = 0;
  Address globals = 0;
  int offset = 0;  ///< of the running instruction
  std::vector<FrameVariable> variables;
  /// A running frame does not say how much of its stack is in use, so any of these may be stale.
  std::vector<Address> stack;
};

struct RunningThreads {
  std::vector<RunningFrame> frames;  ///< the oldest thread's first, and of each thread the outermost first
  std::vector<Address> handled_exceptions;
};

/// The threads go on meanwhile, so it reads them until two readings agree.
RunningThreads read_threads(PythonObjects& python);

}  // namespace memprobe::heap
