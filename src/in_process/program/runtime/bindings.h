#pragma once

// A library opened with RTLD_DEEPBIND, and `dlsym` on the C library's handle, find glibc's malloc and free ahead of a
// preloaded library's. Their blocks would go unwatched, and glibc would abort on being given one of ours. So the
// symbol tables of the C and C++ runtimes are changed, in this process's memory, to give this library's functions.

#include "in_process/program/runtime/libraries.h"

namespace memprobe::guard {

/// Does so if the library is one of those runtimes. False when its symbols could not be written.
bool redirect_symbols_of(const LibraryInfo& library);

/// Libraries that are loaded from now on get `function` under that name, unless the system forbids it or another
/// library has one too, which would then call itself through ours.
void redirect_libc_function(std::string_view name, const void* function);

/// `dlsym` gives `function` from now on, on the handle of any loaded library that has one of that name. False when a
/// library's symbols could not be written.
bool redirect_function(std::string_view name, const void* function);

}  // namespace memprobe::guard
