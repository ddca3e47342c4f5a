#pragma once

// Reaches the program's Python through functions that every version exports, with no header and no sitecustomize.

#include <dlfcn.h>
#include <sys/types.h>

#include <atomic>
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

/// Looks for an interpreter in this process, and says whether there is one. It will call the function once, with the
/// GIL.
bool find_python(void (*once_started)());

/// To be called when the interpreter allocates. Once that has started, it is asked to run watch.py.
void attach_when_python_is_ready();

bool runs_python();
/// Whether the interpreter is shutting down, or has.
bool python_has_ended();

/// This thread's PyThreadState, or null if Python does not know it. Both are signal-safe.
const void* python_thread();
const void* oldest_python_thread();

/// The newest for null, and null after the oldest.
const void* older_python_thread(const void* thread);

/// Whether Python runs watch.py; and whether also this thread could let another have the GIL.
bool python_is_watched();
bool can_ask_python();

/// Work that needs the GIL. It gets a thread of its own, which takes no signal and ends with it.
struct PythonTask {
  void (*prepare)();  ///< runs before the GIL is taken; may be null
  void (*work)();
  int working_seconds;            ///< that an asker waits once the work has the GIL, beyond two for getting it
  std::atomic<pid_t> running_in;  ///< a flag would stay set in a forked child
  std::atomic<bool> has_begun;

  [[nodiscard]] bool is_running() const;
  /// Says whether its thread was made. The work may outlast the wait.
  bool start(bool waits);
  /// For one that was started earlier. Says whether that has ended.
  [[nodiscard]] bool wait() const;
};

/// For such work. It calls a function of watch.py with a tuple, which it drops, and gives the text that it returns.
void call_python(const char* function, PyObject* arguments, std::span<char> into);

/// Calls such a function with a number, as a task that it waits for. One thread at a time may call it.
void ask_python(const char* function, std::uint64_t argument, std::span<char> into, void (*prepare)() = nullptr);

}  // namespace memprobe::guard
