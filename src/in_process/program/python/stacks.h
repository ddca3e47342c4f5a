#pragma once

// Keeps each Python stack once, as a frame and the stack of its caller. Taking one that is known decodes nothing.

#include <string_view>

#include "in_process/guard/signals.h"
#include "in_process/program/python/frames.h"
#include "in_process/program/runtime/guarded.h"

namespace memprobe::guard {

struct PythonFrame {
  std::string_view file;
  std::string_view function;
  std::int32_t line;
};

/// The number of this thread's Python stack. It is 0 if there is none, or no room for it.
std::uint32_t current_python_stack();
/// While a thread works for another that waits, this is that one's stack, and its own frames go on top.
extern constinit thread_local std::uint32_t waiting_python_stack;

BoundedMutex& python_stacks_mutex();

// The rest is signal-safe. A `Sink` has a function `send(bytes, size)`.

/// For a stack other than 0.
const PythonFrame& innermost_frame(std::uint32_t stack);
std::uint32_t caller_of(std::uint32_t stack);

template <typename Sink>
void send_frame(const PythonFrame& frame, Sink& sink) {
  const PythonFrameRecord record{frame.line, static_cast<std::uint16_t>(frame.file.size()),
                                 static_cast<std::uint16_t>(frame.function.size())};
  sink.send(&record, sizeof record);
  sink.send(frame.file.data(), frame.file.size());
  sink.send(frame.function.data(), frame.function.size());
}

template <typename Sink>
void send_python_stack(std::uint32_t stack, Sink& sink) {
  for (; stack != 0; stack = caller_of(stack)) send_frame(innermost_frame(stack), sink);
  send_frame({.line = kEndOfPythonStack}, sink);
}

/// Sends the stack of a PyThreadState, or of null, and keeps nothing.
template <typename Sink>
void send_frames_of(const void* thread, Sink& sink) {
  PythonFrameText text;
  faults([&] {
    for (PythonFrames frames(thread); frames.advance();) {
      frames.decode(text);
      send_frame({text.file.data(), text.function.data(), text.line}, sink);
    }
  });
  send_frame({.line = kEndOfPythonStack}, sink);
}

}  // namespace memprobe::guard
