#include "supervisor/verdict/cause.h"

#include <algorithm>
#include <initializer_list>
#include <string_view>

#include "common/base/names.h"
#include "common/base/text.h"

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
  return starts_with_any(frame.module, {"libc.so", "libc-", "libm.so", "libstdc++", "libgcc_s", "libgomp", "libomp",
                                        "libiomp", "ld-linux", "libc10.so", "libc10_cuda.so", "libcuda"}) ||
         starts_with_any(frame.function, {"std::", "__gnu_cxx::", "c10::", "at::detail::empty_", "at::native::empty",
                                          "at::empty", "at::Tensor::", "at::TensorBase::", "at::vec::"}) ||
         frame.file.find("/include/c++/") != std::string::npos;
}

bool is_interpreter_frame(const Frame& frame) { return starts_with_any(frame.module, {"python", "libpython"}); }

bool is_numpy_frame(const Frame& frame) { return frame.module.starts_with("_multiarray_"); }

bool is_extension_frame(const Frame& frame) {
  return !is_numpy_frame(frame) && !is_library_frame(frame) && !is_dispatcher_frame(frame) &&
         !is_interpreter_frame(frame) &&
         !starts_with_any(frame.module,
                          {"libtorch", "libmkl", "libopenblas", "libscipy_openblas", "_ctypes", "libffi"});
}

bool is_users_native_frame(const Frame& frame) {
  return is_extension_frame(frame) &&
         !starts_with_any(frame.function, {"at::", "torch::", "core::", "alloc::", "<core::", "<alloc::"}) &&
         frame.function != "_start" && frame.module != "no file" &&
         !starts_with_any(frame.module, {"libpthread", "libdnnl", "libsleef", "libblas", "liblapack"}) &&
         frame.file.find("/include/ATen/") == std::string::npos && !frame.file.starts_with("/rustc/");
}

bool is_users_python_frame(const Frame& frame) {
  const auto in_path = [&](std::string_view part) { return frame.file.find(part) != std::string::npos; };
  const std::initializer_list<std::string_view> installed{"/site-packages/", "/dist-packages/", "/lib/python3",
                                                          "/lib64/python3",  "/torchinductor_", "<frozen ",
                                                          "<eval_with_key>"};
  return std::none_of(installed.begin(), installed.end(), in_path);
}

std::string users_line(const Stack& python_stack) {
  const auto own = std::find_if(python_stack.begin(), python_stack.end(), is_users_python_frame);
  return own == python_stack.end() ? "" : own->file + ":" + std::to_string(own->line);
}

std::string cause_of(const Finding& finding) {
  std::string cause = name_of(finding.kind);
  // A hung call is caught at a different spot each time.
  if (finding.kind == FindingKind::hang) return cause;
  std::size_t frames = 0;
  for (const Frame& frame : finding.stack) {
    if (is_dispatcher_frame(frame) || is_library_frame(frame)) continue;
    cause += " " + (frame.function.starts_with("0x") ? frame.module : without_template_arguments(frame.function));
    if (++frames == kTopFrames) break;
  }
  return frames == 0 && finding.buffer ? cause + " " + finding.buffer->name : cause;
}

std::string cause_in_operator(const Finding& finding) {
  Finding kernel{.kind = finding.kind, .buffer = finding.buffer};
  if (finding.kind == FindingKind::wrong_result) kernel.buffer.reset();
  for (Frame frame : finding.stack) {
    frame.function = without_template_arguments(frame.function.substr(0, frame.function.find("::{lambda")));
    const bool is_kernel =
        frame.module.starts_with("libtorch")
            ? frame.function.starts_with("at::") && !matches_any(
                                                        "at::parallel* at::internal::* at::TensorIter* *blas* *gemm* "
                                                        "*gemv* *lapack* *_loop *_loop2d *::operator()",
                                                        frame.function)
            : !is_library_frame(frame) && !starts_with_any(frame.function, {"at::parallel", "at::internal::"}) &&
                  !starts_with_any(frame.module, {"libmkl", "libopenblas"});
    if (is_kernel && (kernel.stack.empty() || kernel.stack.back().function != frame.function))
      kernel.stack.push_back(frame);
  }
  return cause_of(kernel);
}

}  // namespace memprobe
