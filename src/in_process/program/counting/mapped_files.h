#pragma once

// What lies behind a mapping.

#include "in_process/program/counting/state.h"

namespace memprobe::guard {

/// The arguments of `mmap`.
struct MapRequest {
  int protection;
  int flags;
  int file;
};

/// None for a device, whose memory is not the host's.
std::optional<Backing> backing_of(const MapRequest& request);

/// Empty if it is too long.
FileName name_of_file(int descriptor);
/// The number 0 has an empty name, and stands for all that there is no room for.
std::uint16_t number_of_file(Counts& counts, const FileName& name);

}  // namespace memprobe::guard
