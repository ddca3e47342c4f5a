#pragma once

#include "target/guard/platform.h"

namespace memprobe::guard {

/// The site for this thread's native stack. A new one counts its blocks in `library_blocks` too, unless that is null.
/// Thread-safe.
Site& current_site(std::atomic<std::size_t>* library_blocks);

pthread_mutex_t& sites_mutex();

}  // namespace memprobe::guard
