#pragma once

#include <algorithm>
#include <array>
#include <string_view>

namespace memprobe {

/// Whether a Python file is the user's own, and not that of an installed package, of Python or of generated code.
inline bool is_users_python_file(std::string_view file) {
  constexpr std::array kInstalled{"/site-packages/", "/dist-packages/", "/lib/python3",    "/lib64/python3",
                                  "/torchinductor_", "<frozen ",        "<eval_with_key>", "/torch_memprobe/watch.py"};
  return std::ranges::none_of(kInstalled, [&](const char* part) { return file.find(part) != std::string_view::npos; });
}

}  // namespace memprobe
