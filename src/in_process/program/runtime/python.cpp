#include "in_process/program/runtime/python.h"

#include <unistd.h>

#include <cstdio>
#include <ctime>

#include "in_process/guard/signals.h"
#include "in_process/program/runtime/notebook_cells.h"
#include "in_process/program/runtime/process.h"
#include "in_process/program/runtime/python_frames.h"
#include "in_process/program/runtime/signal_mask.h"

namespace memprobe::guard {
namespace {

constexpr int kPyFileInput = 257;
constexpr int kPatienceSeconds = 2;

struct Interpreter {
  int (*is_initialized)();
  int (*add_pending_call)(int (*)(void*), void*);
  void* (*this_thread_state)();
  void* (*main_interpreter)();
  void* (*newest_thread)(void*);
  void* (*older_thread)(const void*);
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
  PyObject* (*call_with)(PyObject*, PyObject*);
  PyObject* (*build)(const char*, ...);
  const char* (*utf8)(PyObject*);
  void (*drop)(PyObject*);
  void (*clear_error)();
};

constinit Interpreter python{};
constinit std::atomic<bool> awaits_python = false;
constinit std::atomic<bool> attached = false;
constinit PyObject* script_globals = nullptr;
void (*after_attaching)() = nullptr;

bool python_is_running() { return attached && python.is_initialized() != 0; }

/// Returns the script's globals, or null.
PyObject* run_script() {
  static FixedText<4096> path;
  static FixedText<16384> source;
  bool was_read = false;
  for (const auto* folder : {&settings->python_folder, &settings->spare_python_folder}) {
    if (was_read || folder->front() == 0) continue;
    set_text(path, folder->data());
    append_text(path, "/watch.py");
    was_read = read_small_file(path.data(), source);
  }
  PyObject* code = was_read ? python.compile(source.data(), path.data(), kPyFileInput) : nullptr;
  PyObject* globals = code != nullptr ? python.new_dict() : nullptr;
  // Before 3.10, code that is given no builtins has none.
  if (globals == nullptr || python.set_item(globals, "__builtins__", python.builtins()) != 0) return nullptr;
  return python.evaluate(code, globals, globals) != nullptr ? globals : nullptr;
}

int attach(void* /*unused*/) {
  attached = true;
  if (!under_test || !learn_python_frames()) ++program->unreadable_pythons;
  prepare_for_cells();
  after_attaching();
  python.clear_error();
  PyObject* globals = run_script();
  if (globals != nullptr && python.call(python.dict_item(globals, "start"), "iy", settings->options.unset ? 1 : 0,
                                        settings->record_file.data()) != nullptr)
    script_globals = globals;
  python.clear_error();
  return 0;
}

void* run_task(void* argument) {
  auto& task = *static_cast<PythonTask*>(argument);
  if (task.prepare != nullptr) task.prepare();
  if (python_is_running()) {
    const int gil = python.take_gil();
    task.has_begun = true;
    task.work();
    python.release_gil(gil);
  }
  task.running_in = 0;
  return nullptr;
}

}  // namespace

bool find_python(void (*once_started)()) {
  after_attaching = once_started;
  awaits_python = resolve(python.is_initialized, "Py_IsInitialized") &&
                  resolve(python.add_pending_call, "Py_AddPendingCall") &&
                  resolve(python.this_thread_state, "PyGILState_GetThisThreadState") &&
                  resolve(python.main_interpreter, "PyInterpreterState_Main") &&
                  resolve(python.newest_thread, "PyInterpreterState_ThreadHead") &&
                  resolve(python.older_thread, "PyThreadState_Next") && resolve(python.holds_gil, "PyGILState_Check") &&
                  resolve(python.take_gil, "PyGILState_Ensure") && resolve(python.release_gil, "PyGILState_Release") &&
                  resolve(python.new_dict, "PyDict_New") && resolve(python.dict_item, "PyDict_GetItemString") &&
                  resolve(python.set_item, "PyDict_SetItemString") && resolve(python.builtins, "PyEval_GetBuiltins") &&
                  resolve(python.compile, "Py_CompileString") && resolve(python.evaluate, "PyEval_EvalCode") &&
                  resolve(python.call, "PyObject_CallFunction") && resolve(python.call_with, "PyObject_CallObject") &&
                  resolve(python.build, "Py_BuildValue") && resolve(python.utf8, "PyUnicode_AsUTF8") &&
                  resolve(python.drop, "Py_DecRef") && resolve(python.clear_error, "PyErr_Clear");
  return python.is_initialized != nullptr;
}

void attach_when_python_is_ready() {
  if (awaits_python.load(std::memory_order_relaxed) && python.is_initialized() != 0 && awaits_python.exchange(false))
    python.add_pending_call(attach, nullptr);
}

bool runs_python() { return python.is_initialized != nullptr; }

bool python_has_ended() { return attached && python.is_initialized() == 0; }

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

const void* older_python_thread(const void* thread) {
  return thread == nullptr ? python.newest_thread(python.main_interpreter()) : python.older_thread(thread);
}

bool python_is_watched() { return script_globals != nullptr && python_is_running(); }

bool can_ask_python() { return python_is_watched() && (python_thread() == nullptr || python.holds_gil() == 0); }

bool PythonTask::is_running() const { return running_in == own_pid; }

bool PythonTask::start(bool waits) {
  if (!python_is_watched() || running_in.exchange(own_pid) == own_pid) return false;
  has_begun = false;
  pthread_t helper{};
  if (const OnlyFaultSignals inherited; pthread_create(&helper, nullptr, run_task, this) != 0) {
    running_in = 0;
    return false;
  }
  const auto joins_within = [&](int seconds) {
    timespec deadline{};
    clock_gettime(CLOCK_REALTIME, &deadline);
    deadline.tv_sec += seconds;
    return pthread_timedjoin_np(helper, nullptr, &deadline) == 0;
  };
  if (!waits || !(joins_within(kPatienceSeconds) || (has_begun && joins_within(working_seconds))))
    pthread_detach(helper);
  return true;
}

bool PythonTask::wait() const {
  constexpr timespec kPause{.tv_nsec = 200'000};
  const std::int64_t began = now_nanoseconds();
  while (is_running() &&
         (now_nanoseconds() - began) / 1'000'000'000 < kPatienceSeconds + (has_begun ? working_seconds : 0))
    nanosleep(&kPause, nullptr);
  return !is_running();
}

void call_python(const char* function, PyObject* arguments, std::span<char> into) {
  PyObject* text =
      arguments != nullptr ? python.call_with(python.dict_item(script_globals, function), arguments) : nullptr;
  const char* bytes = text != nullptr ? python.utf8(text) : nullptr;
  std::snprintf(into.data(), into.size(), "%s", bytes != nullptr ? bytes : "");
  python.clear_error();
  python.drop(text);
  python.drop(arguments);
}

void ask_python(const char* function, std::uint64_t argument, std::span<char> into, void (*prepare)()) {
  // The thread may answer after its asker has given up, so these outlive both.
  static constinit std::pair<const char*, std::uint64_t> question;
  static FixedText<256> answer;
  static constinit PythonTask task{
      .work = [] { call_python(question.first, python.build("(K)", question.second), answer); }};
  if (!can_ask_python() || task.is_running()) return;
  question = {function, argument};
  task.prepare = prepare;
  if (task.start(true) && !task.is_running()) std::snprintf(into.data(), into.size(), "%s", answer.data());
}

/// For record.py.
extern "C" [[gnu::visibility("default")]] void memprobe_count_lost_call() { ++program->lost_calls; }

}  // namespace memprobe::guard
