#pragma once

// Keeps each Python stack once, as a frame and the stack of its caller. Taking one that is known decodes nothing.

#include <pthread.h>

#include <cstdint>
#include <span>
#include <string_view>

#include "in_process/program/runtime/connection.h"

namespace memprobe::guard {

struct PythonFrame {
  std::string_view file;
  std::string_view function;
  std::int32_t line;
};

/// The number of this thread's Python stack. It is 0 if there is none, or no room for it.
std::uint32_t current_python_stack();
std::uint32_t python_stack_of(const void* thread);

// These are signal-safe.

/// For a stack other than 0.
const PythonFrame& innermost_frame(std::uint32_t stack);
std::uint32_t caller_of(std::uint32_t stack);

void send_python_stack(std::uint32_t stack, Connection& connection);
/// Sends the stack of a PyThreadState, or of null, and keeps nothing. Only one thread at a time may call it.
void send_python_stack(const void* thread, Connection& connection);
/// The same, into memory.
void write_python_stack(const void* thread, std::span<char> into);

pthread_mutex_t& python_stacks_mutex();

}  // namespace memprobe::guard
