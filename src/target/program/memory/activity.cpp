#include "target/program/memory/activity.h"

#include <algorithm>
#include <array>

namespace memprobe::guard {
namespace {

constexpr std::array<std::string_view, 7> kLoaders{
    " in __init__\n",           " in from_pretrained\n",        " in load_state_dict\n", "/torch/serialization.py",
    "/torch/jit/_recursive.py", "/torch/jit/_serialization.py", "/safetensors/"};

constexpr std::array<std::string_view, 3> kCompilers{"/torch/_dynamo/convert_frame.py",
                                                     "/torch/_inductor/compile_fx.py", "/torch/_inductor/codecache.py"};

constexpr std::array<std::string_view, 2> kExitHandlers{" in _exitfunc\n", " in _exit_function\n"};

bool has(std::string_view text, std::string_view part) { return text.find(part) != std::string_view::npos; }

std::string_view before(std::string_view text, std::string_view part) {
  return {text.data(), std::min(text.find(part), text.size())};
}

/// A module of the user's may do all the work of a program while it is imported.
bool ends_in_users_module(std::string_view stack) {
  stack.remove_prefix(std::min(stack.rfind("  File \""), stack.size()));
  return has(stack, " in <module>\n") && !has(stack, "-packages/") && !has(stack, "/python3") && !has(stack, "<frozen");
}

}  // namespace

Activity activity_in(std::string_view python_stack) {
  // Below this lie the frames of the parent that multiprocessing forked.
  const std::string_view own = before(python_stack, " in _bootstrap\n");
  const std::string_view imported = before(own, "  File \"<frozen importlib");
  if (imported.size() != own.size() && !ends_in_users_module(imported)) return Activity::once;
  const auto runs = [&](std::string_view code) { return has(own, code); };
  if (std::ranges::any_of(kExitHandlers, runs)) return Activity::once;
  if (std::ranges::any_of(kCompilers, runs)) return Activity::compiling;
  return std::ranges::any_of(kLoaders, runs) ? Activity::loading : Activity::working;
}

}  // namespace memprobe::guard
