#include "in_process/program/faults/watch_script.h"

#include <cstdio>

#include "in_process/program/python/interpreter.h"
#include "in_process/program/runtime/process.h"
#include "in_process/program/runtime/signal_mask.h"

namespace memprobe::guard {
namespace {

constinit struct {
  int (*holds_gil)();
  int (*take_gil)();
  void (*release_gil)(int);
  PyObject* (*new_dict)();
  PyObject* (*dict_item)(PyObject*, const char*);
  int (*set_item)(PyObject*, const char*, PyObject*);
  PyObject* (*builtins)();
  PyObject* (*compile)(const char*, const char*, int);
  PyObject* (*evaluate)(PyObject*, PyObject*, PyObject*);
  PyObject* (*call)(PyObject*, const char*, ...);
  const char* (*utf8)(PyObject*);
  void (*drop)(PyObject*);
  void (*clear_error)();
  PyObject* globals;  ///< once it has started
  FixedText<4096> path;
  FixedText<16384> source;
  // The thread that asks Python may outlast the one that waits for it.
  std::atomic<pid_t> is_asked_in;  ///< a flag would stay set in a forked child
  std::uint64_t question;
  FixedText<256> answer;
} script{};

/// Returns the script's globals, or null.
PyObject* run_script() {
  constexpr int kPyFileInput = 257;
  bool was_read = false;
  for (const auto* folder : {&settings->python_folder, &settings->spare_python_folder}) {
    if (was_read || folder->front() == 0) continue;
    set_text(script.path, folder->data());
    append_text(script.path, "/watch.py");
    was_read = read_small_file(script.path.data(), script.source);
  }
  PyObject* code = was_read ? script.compile(script.source.data(), script.path.data(), kPyFileInput) : nullptr;
  PyObject* globals = code != nullptr ? script.new_dict() : nullptr;
  // Before 3.10, code that is given no builtins has none.
  if (globals == nullptr || script.set_item(globals, "__builtins__", script.builtins()) != 0) return nullptr;
  return script.evaluate(code, globals, globals) != nullptr ? globals : nullptr;
}

void* ask_script(void* /*unused*/) {
  if (!python_has_ended()) {
    const int gil = script.take_gil();
    PyObject* text = script.call(script.dict_item(script.globals, "running_operator"), "K", script.question);
    set_text(script.answer, text != nullptr ? script.utf8(text) : nullptr);
    script.clear_error();
    script.drop(text);
    script.release_gil(gil);
  }
  script.is_asked_in = 0;
  return nullptr;
}

}  // namespace

void start_watch_script() {
  if (!(resolve(script.holds_gil, "PyGILState_Check") && resolve(script.take_gil, "PyGILState_Ensure") &&
        resolve(script.release_gil, "PyGILState_Release") && resolve(script.new_dict, "PyDict_New") &&
        resolve(script.dict_item, "PyDict_GetItemString") && resolve(script.set_item, "PyDict_SetItemString") &&
        resolve(script.builtins, "PyEval_GetBuiltins") && resolve(script.compile, "Py_CompileString") &&
        resolve(script.evaluate, "PyEval_EvalCode") && resolve(script.call, "PyObject_CallFunction") &&
        resolve(script.utf8, "PyUnicode_AsUTF8") && resolve(script.drop, "Py_DecRef") &&
        resolve(script.clear_error, "PyErr_Clear")))
    return;
  script.clear_error();
  PyObject* globals = run_script();
  if (globals != nullptr && script.call(script.dict_item(globals, "start"), "iyi", settings->options.unset ? 1 : 0,
                                        settings->record_file.data(), settings->options.simulates() ? 1 : 0) != nullptr)
    script.globals = globals;
}

void ask_for_running_operator(std::uint64_t thread, std::span<char> into) {
  constexpr int kPatienceSeconds = 2;
  if (script.globals == nullptr || python_has_ended() || (python_thread() != nullptr && script.holds_gil() != 0) ||
      script.is_asked_in.exchange(own_pid) == own_pid)
    return;
  script.question = thread;
  script.answer[0] = 0;
  pthread_t helper{};
  if (const OnlyFaultSignals inherited; pthread_create(&helper, nullptr, ask_script, nullptr) != 0) {
    script.is_asked_in = 0;
    return;
  }
  const std::int64_t now = now_nanoseconds(CLOCK_REALTIME);
  const timespec deadline{now / kNanosecondsPerSecond + kPatienceSeconds, now % kNanosecondsPerSecond};
  if (pthread_timedjoin_np(helper, nullptr, &deadline) != 0) return void(pthread_detach(helper));
  std::snprintf(into.data(), into.size(), "%s", script.answer.data());
}

/// For record.py.
extern "C" [[gnu::visibility("default")]] void memprobe_count_lost_call() { ++program->lost_calls; }

}  // namespace memprobe::guard
