#pragma once

#include <unwind.h>

#include "memprobe/fault.h"

namespace memprobe {

/// Fills `stack` without allocating. In a signal handler, `signals` of 1 starts at the interrupted instruction, and 2
/// at the one that the signal before that interrupted.
template <std::size_t kFrames>
void capture_stack(RawStackOf<kFrames>& stack, unsigned signals = 0) {
  struct Walk {
    RawStackOf<kFrames>& stack;
    unsigned signals_to_skip;
  };
  Walk walk{stack, signals};
  stack.depth = 0;
  _Unwind_Backtrace(
      [](_Unwind_Context* context, void* argument) {
        auto& state = *static_cast<Walk*>(argument);
        int interrupted = 0;
        const std::uint64_t address = _Unwind_GetIPInfo(context, &interrupted);
        if (interrupted != 0 && state.signals_to_skip != 0) --state.signals_to_skip;
        if (state.signals_to_skip != 0 || address == 0) return _URC_NO_REASON;
        // A return address lies after its call, and may belong to the next line or function.
        state.stack.frames[state.stack.depth++] = interrupted != 0 ? address : address - 1;
        return state.stack.depth < state.stack.frames.size() ? _URC_NO_REASON : _URC_END_OF_STACK;
      },
      &walk);
}

}  // namespace memprobe
