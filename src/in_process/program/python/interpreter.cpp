#include "in_process/program/python/interpreter.h"

#include <cstdlib>

#include "in_process/guard/signals.h"
#include "in_process/program/python/frames.h"
#include "in_process/program/runtime/process.h"

namespace memprobe::guard {
namespace {

/// All but the two flags is set before the program has a second thread.
constinit struct {
  const char* (*version)();
  int (*is_initialized)();
  int (*add_pending_call)(int (*)(void*), void*);
  void* (*this_thread_state)();
  void* (*main_interpreter)();
  void* (*newest_thread)(void*);
  void* (*older_thread)(const void*);
  PyObject* (*modules)();
  PyObject* (*build)(const char*, ...);
  void (*clear_error)();
  void (*once_started)();
  void (*at_exit)();
  PythonPlace place;
  std::atomic<bool> is_awaited;
  std::atomic<bool> is_attached;
} python{};

bool python_is_running() { return python.is_attached && python.is_initialized() != 0; }

int attach(void* /*unused*/) {
  python.place.modules = address_of(python.modules());
  python.is_attached = true;
  if (!under_test || !learn_python_frames(python.place)) ++program->unreadable_pythons;
  python.once_started();
  python.clear_error();
  dlerror();
  return 0;
}

}  // namespace

bool find_python(void (*once_started)()) {
  python.once_started = once_started;
  python.is_awaited = resolve(python.is_initialized, "Py_IsInitialized") && resolve(python.version, "Py_GetVersion") &&
                      resolve(python.add_pending_call, "Py_AddPendingCall") &&
                      resolve(python.this_thread_state, "PyGILState_GetThisThreadState") &&
                      resolve(python.main_interpreter, "PyInterpreterState_Main") &&
                      resolve(python.newest_thread, "PyInterpreterState_ThreadHead") &&
                      resolve(python.older_thread, "PyThreadState_Next") &&
                      resolve(python.modules, "PyImport_GetModuleDict") && resolve(python.clear_error, "PyErr_Clear");
  if (python.is_awaited && std::string_view(python.version()).starts_with("3.")) {
    python.place.minor_version = static_cast<std::uint32_t>(std::strtoul(python.version() + 2, nullptr, 10));
    python.place.is_free_threaded = dlsym(RTLD_DEFAULT, "_Py_DecRefShared") != nullptr ? 1 : 0;
  }
  return python.is_initialized != nullptr;
}

void attach_when_python_is_ready() {
  if (python.is_awaited.load(std::memory_order_relaxed) && python.is_initialized() != 0 &&
      python.is_awaited.exchange(false))
    python.add_pending_call(attach, nullptr);
}

/// It keeps the few objects that it makes.
void call_at_python_exit(void (*function)()) {
  /// As `PyMethodDef` is laid out.
  struct Method {
    const char* name;
    PyObject* (*call)(PyObject*, PyObject*);
    int flags;
    const char* doc;
  };
  constexpr int kTakesNoArguments = 4;
  static constexpr Method kCallback{"memprobe_at_exit",
                                    [](PyObject*, PyObject*) { return python.at_exit(), python.build(""); },
                                    kTakesNoArguments, nullptr};
  PyObject* (*import)(const char*) = nullptr;
  PyObject* (*new_function)(const Method*, PyObject*, PyObject*) = nullptr;
  PyObject* (*call_method)(PyObject*, const char*, const char*, ...) = nullptr;
  if (!(resolve(python.build, "Py_BuildValue") && resolve(import, "PyImport_ImportModule") &&
        resolve(new_function, "PyCFunction_NewEx") && resolve(call_method, "PyObject_CallMethod")))
    return;
  python.at_exit = function;
  if (PyObject* module = import("atexit"))
    call_method(module, "register", "N", new_function(&kCallback, nullptr, nullptr));
}

PythonPlace python_place() {
  PythonPlace place = python.place;
  place.thread = address_of(oldest_python_thread());
  place.modules = place.thread != 0 ? place.modules : 0;
  return place;
}

bool python_has_ended() { return python.is_attached && python.is_initialized() == 0; }

const void* python_thread() { return python_is_running() ? python.this_thread_state() : nullptr; }

const void* oldest_python_thread() {
  constexpr int kMostThreads = 100'000;  // the list may change as it is read
  void* oldest = nullptr;
  faults([&] {
    void* thread = python_is_running() ? python.newest_thread(python.main_interpreter()) : nullptr;
    for (int count = 0; thread != nullptr && count < kMostThreads; ++count)
      thread = python.older_thread(oldest = thread);
  });
  return oldest;
}

}  // namespace memprobe::guard
