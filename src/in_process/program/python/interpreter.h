#pragma once

// Reaches the program's Python through functions that every version exports, with no header and no sitecustomize.

#include <dlfcn.h>

#include "memprobe/python_place.h"

namespace memprobe::guard {

struct PyObject;

/// Finds one of the interpreter's functions or objects.
template <typename Symbol>
bool resolve(Symbol*& symbol, const char* name) {
  symbol = reinterpret_cast<Symbol*>(dlsym(RTLD_DEFAULT, name));
  return symbol != nullptr;
}

/// Looks for an interpreter in this process, and says whether there is one. It will call the function once, with the
/// GIL, before the program's own code.
bool find_python(void (*once_started)());
/// To be called when the interpreter allocates.
void attach_when_python_is_ready();
/// For that one call. The function will be the last of Python's `atexit` callbacks.
void call_at_python_exit(void (*function)());

// These are signal-safe.

PythonPlace python_place();
/// Whether the interpreter is shutting down, or has.
bool python_has_ended();
/// This thread's PyThreadState, or null if Python does not know it.
const void* python_thread();
const void* oldest_python_thread();

}  // namespace memprobe::guard
