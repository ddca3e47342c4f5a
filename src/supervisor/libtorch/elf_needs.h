#pragma once

#include <set>
#include <string>

#include "common/base/text.h"

namespace memprobe {

/// What a shared library wants loaded before it, together with the libraries beside it that it links.
struct ElfNeeds {
  std::set<std::string> libraries;  ///< its DT_NEEDED names
  bool calls_python = false;        ///< it refers to a symbol of Python or of PyTorch's bindings
  bool calls_asan = false;          ///< it was compiled with -fsanitize=address
  bool registers_kernels = false;   ///< it calls the functions behind TORCH_LIBRARY or TORCH_LIBRARY_IMPL
};

/// Throws CannotCheck when the file is not a shared library.
ElfNeeds read_elf_needs(const std::string& path);

}  // namespace memprobe
