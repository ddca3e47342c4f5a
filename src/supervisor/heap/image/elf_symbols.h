#pragma once

#include "supervisor/heap/image/cached_memory.h"

namespace memprobe::heap {

/// The address of a symbol that the program or library at `start` exports, or 0. It reads the tables that the loader
/// has mapped, since the file may lie in a container, or have been replaced since.
Address exported_symbol(CachedMemory& memory, Address start, std::string_view name);

}  // namespace memprobe::heap
