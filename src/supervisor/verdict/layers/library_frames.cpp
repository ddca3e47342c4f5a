#include "supervisor/verdict/layers/library_frames.h"

#include "common/base/python_files.h"
#include "supervisor/verdict/frames.h"

namespace memprobe {
namespace {

constexpr std::size_t kMostCallers = 3;

bool is_of_torch(const Frame& frame) {
  return package_of(frame.file) == "torch" || is_generated_by_inductor(frame.file) ||
         frame.file.starts_with("<eval_with_key>");
}

/// The line that called it says as much.
bool only_runs_operator(const Frame& frame) {
  return package_of(frame.file) != "torch" ||
         matches_any("torch/nn/* torch/functional.py torch/_* torch/autograd/* torch/fx/*",
                     std::string(path_among_packages(frame.file)));
}

}  // namespace

bool is_wrapper_frame(const Frame& frame) {
  if (is_users_python_frame(frame)) return false;
  return frame.source.find("*args") != std::string::npos || frame.file.starts_with("<frozen ") ||
         matches_any("_call_impl _wrapped_call_impl _engine_run_backward", frame.function);
}

LibraryFrames library_frames_of(const Stack& python_stack) {
  LibraryFrames found;
  bool has_left_torch = false;
  for (const Frame& frame : python_stack) {
    if (is_users_python_frame(frame)) break;
    if (is_of_torch(frame)) {
      if (found.innermost.empty() && !is_wrapper_frame(frame) && !only_runs_operator(frame))
        found.innermost.push_back(frame);
    } else if (!has_left_torch && !frame.file.starts_with("<frozen ")) {
      found.innermost.push_back(frame);
      has_left_torch = true;
    } else if (!is_wrapper_frame(frame) && !package_of(frame.file).empty() &&
               !matches_any("forward __call__ <*>", frame.function) &&
               frame.function != found.innermost.back().function &&
               std::ranges::count(found.callers, frame.function) == 0) {
      found.callers.push_back(frame.function);
    }
  }
  if (found.callers.size() > kMostCallers)
    found.callers.erase(found.callers.begin(), found.callers.end() - kMostCallers);
  return found;
}

}  // namespace memprobe
