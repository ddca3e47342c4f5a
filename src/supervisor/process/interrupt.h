#pragma once

// Ctrl-C, SIGTERM and SIGHUP become an exception wherever the supervisor waits, so that destructors end
// every child and remove every temporary file.

#include <exception>

namespace memprobe {

struct Interrupted : std::exception {
  [[nodiscard]] const char* what() const noexcept override { return "interrupted"; }
};

/// Call once. Under nohup, SIGHUP stays ignored.
void catch_interrupts();

/// Becomes readable, and stays so, once a signal has come.
int interrupt_fd();
void throw_if_interrupted();

/// Ends the process by the signal that came, as the shell expects.
[[noreturn]] void die_of_interrupt();

}  // namespace memprobe
