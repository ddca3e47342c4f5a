#pragma once

#include <cassert>

#include "in_process/program/runtime/libraries.h"

namespace memprobe::guard {

/// For a call that came through a library's symbol table, so another library has the function.
template <auto kOurs>
auto real_function(std::string_view name) {
  static constinit std::atomic<std::uintptr_t> address = 0;
  for (int tries = 0; address == 0 && tries < 2; ++tries) {
    if (tries != 0) refresh_libraries();  // a program that was built for gprof keeps our hook to itself
    for (const LibraryInfo& library : known_libraries()) {
      if (address == 0 && library.role != LibraryRole::memprobe && library.presence == Presence::loaded &&
          library.image.defines(name))
        address = library.image.function(name).begin;
    }
  }
  assert(address != 0);
  return reinterpret_cast<decltype(kOurs)>(address.load(std::memory_order_relaxed));
}

}  // namespace memprobe::guard
