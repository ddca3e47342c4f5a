#pragma once

#include <string>

#include "core/text.h"

namespace memprobe {

/// What a shared library wants loaded before it.
struct ElfNeeds {
  Words libraries;            ///< its DT_NEEDED names
  bool calls_python = false;  ///< it refers to a symbol of Python or of PyTorch's bindings
  bool calls_asan = false;    ///< it was compiled with -fsanitize=address
};

/// Throws CannotCheck when the file is not a shared library.
ElfNeeds read_elf_needs(const std::string& path);

}  // namespace memprobe
