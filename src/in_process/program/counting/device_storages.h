#pragma once

// Many back ends tell nobody of their allocations. Their bytes are those of their storages, each of which is a malloc
// block that says where its data is, and how large.

#include "in_process/program/counting/pauses.h"

namespace memprobe::guard {

/// Takes a `c10::Device`. All processes of the job agree on the answer.
Space space_of_device(std::uint16_t device);

/// For the storage of each new or changed tensor, on any device. A storage can also be given other data by itself, so
/// this looks again at the latest ones, and at a few of the others in turn.
void count_storage(std::uintptr_t storage, std::uint16_t device);

/// Takes any malloc block.
void count_freed_storage(std::uintptr_t block);

}  // namespace memprobe::guard
