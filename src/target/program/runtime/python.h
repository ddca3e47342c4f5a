#pragma once

// Reaches the program's Python through functions that every version exports, with no header and no sitecustomize.
//
// Stacks come from faulthandler, which can read them without the GIL. Its signal handlers are called directly, and what
// they write to a descriptor that does not exist is caught in this library's `write`.

#include <cstdint>
#include <span>
#include <string_view>

namespace memprobe::guard {

/// Looks for an interpreter in this process, and says whether there is one.
bool find_python();

/// To be called when the interpreter allocates. Once that has started, it is asked to run watch.py.
void attach_when_python_is_ready();

/// Whether the interpreter is shutting down, or has.
bool python_has_ended();

/// Whether Python knows this thread.
bool is_python_thread();

enum class Threads { current, all };
/// Writes a text that ends in a zero byte, and is empty without Python. Signal-safe.
void dump_python_stacks(Threads which, std::span<char> into);
/// Takes the text of a `write`, if the descriptor is the one that those stacks are written to.
bool capture_python_stack(int descriptor, std::string_view text);

/// Asks Python which operator that thread has called through `torch.ops`. This starts a thread that needs the GIL, and
/// gives up after a while.
void ask_for_operator(std::uint64_t thread, std::span<char> into);

}  // namespace memprobe::guard
