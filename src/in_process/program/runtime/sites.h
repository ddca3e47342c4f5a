#pragma once

#include "in_process/program/runtime/guarded.h"
#include "in_process/program/runtime/libraries.h"

namespace memprobe::guard {

/// The site for this thread's native stack. A new one belongs to `library`, unless that is null. Thread-safe.
Site& current_site(LibraryInfo* library);

/// A site of its own for the calls that come to `site` from one Python stack.
Site& site_from_python(const Site& site, std::uint32_t python_stack);

BoundedMutex& sites_mutex();

}  // namespace memprobe::guard
