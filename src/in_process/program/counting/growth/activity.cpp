#include "in_process/program/counting/growth/activity.h"

#include "common/base/python_files.h"
#include "in_process/program/python/stacks.h"

namespace memprobe::guard {
namespace {

/// What runs below an `__init__` is start-up until one stack there has been seen this often.
constexpr unsigned kRepeatsOfWork = 32;

bool is_named(const PythonFrame& frame, std::initializer_list<std::string_view> functions) {
  return std::ranges::find(functions, frame.function) != functions.end();
}

Activity activity_of(const PythonFrame& frame) {
  if (is_named(frame, {"_exitfunc", "_exit_function"})) return Activity::once;
  if (has_any(frame.file,
              {"/torch/_dynamo/convert_frame.py", "/torch/_inductor/compile_fx.py", "/torch/_inductor/codecache.py"}))
    return Activity::compiling;
  const bool loads =
      is_named(frame, {"from_pretrained", "load_state_dict"}) ||
      has_any(frame.file, {"/torch/serialization.py", "/torch/jit/_recursive.py", "/torch/jit/_serialization.py"}) ||
      package_of(frame.file) == "safetensors";
  return loads ? Activity::loading : Activity::working;
}

/// PyTorch's own constructors only make parameters, however many layers a model has. One that repeats and runs backward
/// passes, as `LightningCLI` does, is no loading whatever follows it.
Activity activity_below(Counts& counts, std::uint32_t constructor, std::uint32_t python_stack) {
  if (Activity* known = counts.working_constructors.find(constructor)) {
    if (is_backward_pass(python_stack)) *known = Activity::working;
    return *known;
  }
  if (package_of(innermost_frame(constructor).file) == "torch") return Activity::loading;
  unsigned* times = counts.times_seen.find(python_stack);
  if (times == nullptr) counts.times_seen.insert(python_stack, 1);
  if (times != nullptr && ++*times >= kRepeatsOfWork)
    counts.working_constructors.insert(constructor, Activity::in_constructor);
  return Activity::loading;
}

/// A module of the user's may do all the work of a program while it is imported.
bool is_users_module(const PythonFrame& frame) {
  return frame.function == "<module>" && is_users_python_file(frame.file);
}

}  // namespace

bool is_backward_pass(std::uint32_t python_stack) {
  return python_stack != 0 && is_named(innermost_frame(python_stack), {"_engine_run_backward", "backward"}) &&
         has_any(innermost_frame(python_stack).file, {"/torch/autograd/graph.py", "/torch/autograd/__init__.py"});
}

Activity activity_in(Counts& counts, std::uint32_t python_stack) {
  Activity activity = Activity::working;
  bool in_users_import = false;
  const PythonFrame* inner = nullptr;
  std::uint32_t constructor = 0;  // the innermost
  for (std::uint32_t stack = python_stack; stack != 0; stack = caller_of(stack)) {
    const PythonFrame& frame = innermost_frame(stack);
    // Below this lie the frames of the parent that multiprocessing forked.
    if (frame.function == "_bootstrap") break;
    if (!in_users_import && frame.file.starts_with("<frozen importlib")) {
      if (inner == nullptr || !is_users_module(*inner)) return Activity::once;
      in_users_import = true;
    }
    activity = std::max(activity, activity_of(frame));
    if (constructor == 0 && frame.function == "__init__") constructor = stack;
    inner = &frame;
  }
  return constructor != 0 && activity == Activity::working ? activity_below(counts, constructor, python_stack)
                                                           : activity;
}

}  // namespace memprobe::guard
