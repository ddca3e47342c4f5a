#include "supervisor/verdict/frames.h"

#include <algorithm>
#include <initializer_list>
#include <string_view>
#include <utility>

#include "common/base/known_libraries.h"
#include "common/base/python_files.h"

namespace memprobe {
namespace {

constexpr std::size_t kTopFrames = 2;

bool starts_with_any(std::string_view text, std::initializer_list<std::string_view> prefixes) {
  return std::any_of(prefixes.begin(), prefixes.end(),
                     [&](std::string_view prefix) { return text.starts_with(prefix); });
}

std::string without_template_arguments(std::string_view function) {
  std::string name;
  int depth = 0;
  for (const char c : function) {
    if (c == '<') ++depth;
    if (depth == 0) name += c;
    if (c == '>' && depth > 0) --depth;
  }
  return name;
}

bool has_role(const Frame& frame, std::initializer_list<LibraryRole> roles) {
  return std::ranges::find(roles, known_library(frame.module).role) != roles.end();
}

bool is_libtorch_frame(const Frame& frame) { return has_role(frame, {LibraryRole::libtorch, LibraryRole::torch_cpu}); }

bool is_kernel_frame(const Frame& frame) {
  if (is_library_frame(frame) || is_dispatcher_frame(frame) || has_role(frame, {LibraryRole::blas}) ||
      starts_with_any(frame.function, {"at::parallel", "at::internal::"}))
    return false;
  return !is_libtorch_frame(frame) ||
         (frame.function.starts_with("at::") &&
          !matches_any("at::TensorIter* *blas* *gemm* *gemv* *lapack* *_loop *_loop2d *::operator()", frame.function));
}

}  // namespace

bool is_dispatcher_frame(const Frame& frame) {
  return starts_with_any(frame.function, {"c10::impl::", "c10::Dispatcher", "c10::KernelFunction", "c10::BoxedKernel",
                                          "c10::OperatorHandle", "c10::TypedOperatorHandle", "c10::callUnboxed",
                                          "c10::detail::", "c10::guts::", "c10::function_ref",
                                          "at::_ops::", "at::wrapper_", "at::redispatch::", "at::native::DispatchStub",
                                          "torch::autograd::", "torch::ADInplaceOrView::", "torch::TraceType::",
                                          "torch::stable::detail::", "StableIValueBoxedKernel"}) ||
         frame.file.find("ATen/core/boxing/") != std::string::npos ||
         frame.file.find("ATen/core/dispatch/") != std::string::npos;
}

bool is_library_frame(const Frame& frame) {
  return has_role(frame, {LibraryRole::libc, LibraryRole::cxx_runtime, LibraryRole::support}) ||
         starts_with_any(frame.function, {"std::", "__gnu_cxx::", "c10::", "at::detail::empty_", "at::native::empty",
                                          "at::empty", "at::Tensor::", "at::TensorBase::", "at::vec::"}) ||
         frame.file.find("/include/c++/") != std::string::npos;
}

bool is_interpreter_frame(const Frame& frame) { return has_role(frame, {LibraryRole::interpreter}); }

bool is_mkl_frame(const Frame& frame) {
  return matches_any("mkl_* mm_internal_* mm_account_*", frame.function) || frame.module.starts_with("libmkl");
}

bool is_numpy_frame(const Frame& frame) { return has_role(frame, {LibraryRole::numpy}); }

bool is_extension_frame(const Frame& frame) {
  return has_role(frame, {LibraryRole::other, LibraryRole::backend}) && !is_library_frame(frame) &&
         !is_dispatcher_frame(frame);
}

bool is_users_native_frame(const Frame& frame) {
  return is_extension_frame(frame) &&
         !starts_with_any(frame.function, {"at::", "torch::", "core::", "alloc::", "<core::", "<alloc::"}) &&
         frame.function != "_start" && frame.module != "no file" && has_role(frame, {LibraryRole::other}) &&
         frame.file.find("/include/ATen/") == std::string::npos && !frame.file.starts_with("/rustc/");
}

const Frame* allocating_frame(const Stack& stack) {
  const auto frame = std::ranges::find_if_not(stack, is_library_frame);
  return frame == stack.end() ? nullptr : &*frame;
}

bool is_from_extension(const Stack& allocated_at) {
  const Frame* frame = allocating_frame(allocated_at);
  return frame != nullptr && is_extension_frame(*frame);
}

bool is_users_python_frame(const Frame& frame) { return frame.is_own || is_users_python_file(frame.file); }

std::string line_of(const Frame& frame, const std::string& file) {
  return (frame.cell != 0 ? "Cell In[" + std::to_string(frame.cell) + "], line " : file + ":") +
         std::to_string(frame.line);
}

std::string users_line(const Stack& python_stack) {
  const auto own = std::find_if(python_stack.begin(), python_stack.end(), is_users_python_frame);
  return own == python_stack.end() ? "" : line_of(*own, own->file);
}

Words kernel_of(const Stack& stack) {
  Words names;
  std::string inner;
  for (Frame frame : stack) {
    frame.function = without_template_arguments(frame.function.substr(0, frame.function.find("::{lambda")));
    if (!is_kernel_frame(frame) || std::exchange(inner, frame.function) == frame.function) continue;
    names.push_back(frame.function.starts_with("0x") ? frame.module : frame.function);
    if (names.size() == kTopFrames) break;
  }
  return names;
}

}  // namespace memprobe
