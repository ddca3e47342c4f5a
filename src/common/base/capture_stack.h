#pragma once

#include <unwind.h>

#include "memprobe/fault.h"

namespace memprobe {

/// Fills `stack` without allocating. In a signal handler, `from_signal` starts at the interrupted instruction.
inline void capture_stack(RawStack& stack, bool from_signal = false) {
  struct Walk {
    RawStack& stack;
    bool skipping;
  };
  Walk walk{stack, from_signal};
  stack.depth = 0;
  _Unwind_Backtrace(
      [](_Unwind_Context* context, void* argument) {
        auto& state = *static_cast<Walk*>(argument);
        int interrupted = 0;
        const std::uint64_t address = _Unwind_GetIPInfo(context, &interrupted);
        state.skipping = state.skipping && interrupted == 0;
        if (state.skipping || address == 0) return _URC_NO_REASON;
        // A return address lies after its call, and may belong to the next line or function.
        state.stack.frames[state.stack.depth++] = interrupted != 0 ? address : address - 1;
        return state.stack.depth < state.stack.frames.size() ? _URC_NO_REASON : _URC_END_OF_STACK;
      },
      &walk);
}

}  // namespace memprobe
