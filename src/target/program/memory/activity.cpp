#include "target/program/memory/activity.h"

#include <algorithm>
#include <initializer_list>

#include "target/program/runtime/python_stacks.h"

namespace memprobe::guard {
namespace {

bool is_in(const PythonFrame& frame, std::initializer_list<std::string_view> paths) {
  return std::ranges::any_of(paths,
                             [&](std::string_view path) { return frame.file.find(path) != std::string_view::npos; });
}

bool is_named(const PythonFrame& frame, std::initializer_list<std::string_view> functions) {
  return std::ranges::find(functions, frame.function) != functions.end();
}

Activity activity_of(const PythonFrame& frame) {
  if (is_named(frame, {"_exitfunc", "_exit_function"})) return Activity::once;
  if (is_in(frame,
            {"/torch/_dynamo/convert_frame.py", "/torch/_inductor/compile_fx.py", "/torch/_inductor/codecache.py"}))
    return Activity::compiling;
  const bool loads = is_named(frame, {"__init__", "from_pretrained", "load_state_dict"}) ||
                     is_in(frame, {"/torch/serialization.py", "/torch/jit/_recursive.py",
                                   "/torch/jit/_serialization.py", "/safetensors/"});
  return loads ? Activity::loading : Activity::working;
}

/// A module of the user's may do all the work of a program while it is imported.
bool is_users_module(const PythonFrame& frame) {
  return frame.function == "<module>" && !is_in(frame, {"-packages/", "/python3", "<frozen"});
}

}  // namespace

Activity activity_in(std::uint32_t python_stack) {
  Activity activity = Activity::working;
  bool in_users_import = false;
  const PythonFrame* inner = nullptr;
  for (; python_stack != 0; python_stack = caller_of(python_stack)) {
    const PythonFrame& frame = innermost_frame(python_stack);
    // Below this lie the frames of the parent that multiprocessing forked.
    if (frame.function == "_bootstrap") break;
    if (!in_users_import && frame.file.starts_with("<frozen importlib")) {
      if (inner == nullptr || !is_users_module(*inner)) return Activity::once;
      in_users_import = true;
    }
    activity = std::max(activity, activity_of(frame));
    inner = &frame;
  }
  return activity;
}

}  // namespace memprobe::guard
