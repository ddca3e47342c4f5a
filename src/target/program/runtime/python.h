#pragma once

// Reaches the program's Python through functions that every version exports, with no header and no sitecustomize.

#include <dlfcn.h>

#include <cstdint>
#include <span>

namespace memprobe::guard {

struct PyObject;

/// Finds one of the interpreter's functions or objects.
template <typename Symbol>
bool resolve(Symbol*& symbol, const char* name) {
  symbol = reinterpret_cast<Symbol*>(dlsym(RTLD_DEFAULT, name));
  return symbol != nullptr;
}

/// Looks for an interpreter in this process, and says whether there is one.
bool find_python();

/// To be called when the interpreter allocates. Once that has started, it is asked to run watch.py.
void attach_when_python_is_ready();

/// Whether the interpreter is shutting down, or has.
bool python_has_ended();

/// This thread's PyThreadState, or null if Python does not know it. Both are signal-safe.
const void* python_thread();
const void* oldest_python_thread();

/// Whether Python runs, and this thread could let another have the GIL.
bool can_ask_python();

/// Calls a function of watch.py with a number, and gives the text that it returns. This starts a thread that needs the
/// GIL, which runs `prepare` first, and gives up after a while.
void ask_python(const char* function, std::uint64_t argument, std::span<char> into, void (*prepare)() = nullptr);

}  // namespace memprobe::guard
