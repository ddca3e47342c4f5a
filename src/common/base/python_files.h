#pragma once

// Whose code a Python file is. Both the preloaded library and the supervisor go by this alone.

#include <algorithm>
#include <array>
#include <string_view>

namespace memprobe {

/// What follows the folder of installed packages, as in `torch/nn/init.py`; empty for a file that is not below one.
constexpr std::string_view path_among_packages(std::string_view file) {
  for (const std::string_view folder : {"/site-packages/", "/dist-packages/"}) {
    if (const std::size_t at = file.rfind(folder); at != std::string_view::npos) {
      file.remove_prefix(at + folder.size());
      return file;
    }
  }
  return {};
}

/// The name of the installed package that has the file, or nothing.
constexpr std::string_view package_of(std::string_view file) {
  const std::string_view path = path_among_packages(file);
  return {path.data(), std::min(path.find_first_of("/."), path.size())};
}

/// Whether the file lies below a folder such as `lib/python3.12` or `lib64/python3.13t`.
constexpr bool is_of_standard_library(std::string_view file) {
  return std::ranges::any_of(std::array<std::string_view, 2>{"/lib/python3.", "/lib64/python3."}, [&](auto start) {
    const std::size_t at = file.rfind(start);
    const std::size_t end = at == file.npos ? at : file.find_first_not_of("0123456789t", at + start.size());
    return end != file.npos && file[end] == '/';
  });
}

/// Its cache may lie anywhere. A file there is named by a hash, in a folder of that name's second and third letter.
constexpr bool is_generated_by_inductor(std::string_view file) {
  constexpr std::size_t kEndLength = 59;
  const std::string_view end = file.substr(file.size() - std::min(file.size(), kEndLength));
  return file.find("/torchinductor_") != std::string_view::npos ||
         (end.size() == kEndLength && end[0] == '/' && end.substr(3, 2) == "/c" &&
          end.substr(1, 2) == end.substr(5, 2) && end.ends_with(".py"));
}

/// Whether a file is the user's own, and not that of an installed package, of Python, of memprobe or of generated code.
constexpr bool is_users_python_file(std::string_view file) {
  constexpr std::array kOthers{"<frozen ", "<eval_with_key>", "/torch_memprobe/watch.py", "/share/memprobe/python/"};
  return path_among_packages(file).empty() && !is_of_standard_library(file) && !is_generated_by_inductor(file) &&
         std::ranges::none_of(kOthers, [&](const char* part) { return file.find(part) != std::string_view::npos; });
}

/// A notebook's cell is a file that exists only in Python's `linecache`.
constexpr bool is_notebook_cell(std::string_view file) {
  return (file.find("/ipykernel_") != file.npos || file.find("ipython-input-") != file.npos) &&
         is_users_python_file(file);
}

}  // namespace memprobe
