#include "common/base/own_packages.h"

#include <algorithm>

#include "common/base/python_files.h"

namespace memprobe {
namespace {

/// These run somebody's program even where that is installed too, and so cannot be told from a library.
constexpr const char* kKnownRunners =
    "torch torch_memprobe pytest _pytest gunicorn uvicorn hypercorn flask celery ray accelerate deepspeed coverage "
    "debugpy ipykernel* IPython jupyter*";

bool is_console_script(std::string_view file) {
  const std::size_t name = file.rfind('/');
  return name != std::string_view::npos && file.substr(0, name).ends_with("bin") && !file.ends_with(".py");
}

bool is_runpy(std::string_view file) { return file == "<frozen runpy>" || file.ends_with("/runpy.py"); }

}  // namespace

void OwnPackages::learn_from(std::span<const std::string> files) {
  if (files.empty() || !(is_runpy(files[0]) || is_console_script(files[0]))) return;
  const auto first = std::find_if(files.begin() + 1, files.end(), [](const std::string& file) {
    return !package_of(file).empty() || is_users_python_file(file);
  });
  const std::string package(first != files.end() ? package_of(*first) : "");
  if (package.empty() || matches_any(kKnownRunners, package)) return;
  // Python makes code such as a dataclass's `__init__` from a string.
  const auto is_users_file = [](const std::string& file) {
    return !file.starts_with('<') && is_users_python_file(file);
  };
  (std::any_of(first, files.end(), is_users_file) ? runners_ : started_).insert(package);
}

bool OwnPackages::has(std::string_view file) const {
  const std::string_view package = package_of(file);
  return named_.contains(package) || (started_.contains(package) && !runners_.contains(package));
}

}  // namespace memprobe
